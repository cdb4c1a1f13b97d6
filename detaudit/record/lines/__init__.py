"""Traces the user's own Python statements, holds their values, and runs edited code. It does not import torch.

A plan comes in, and says which of these to do; read `plugin.py` first. Visits and `Probed` notes go out.

- To trace, `tracer.py` writes the visits that `detaudit.flow` reads. `lookup.py` finds a statement's variables, and
  `digests.py` fingerprints them.
- To hold a statement, `probes.py` wraps its expressions and `rewriting.py` runs the changed code. `holder.py` then
  supplies the first run's values, and each one that it had to replace leads to a `Probed` note.
- To try an edit, `rewriting.py` runs the edited code in the same way.
"""
