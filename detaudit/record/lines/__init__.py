"""Traces the user's own Python statements, holds their values, and runs edited code. It does not import torch.

The plan says which of these to do; read `setup.py` first. `tracer.py` writes the visits that `detaudit.flow` reads. To
hold a statement, `probes.py` wraps its expressions and `rewriting.py` runs the changed code. `holder.py` then supplies
the first run's values, and each one that it had to replace leads to a `Probed` note.
"""
