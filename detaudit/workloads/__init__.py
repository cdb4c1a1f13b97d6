"""Runs what is audited: a model, a function or a whole program.

A workload takes a `Run`, executes the user's code once under the recorder, and leaves traces in the run's folder. Read
`workload.py` first, for the interface. `script.py` runs a program, `model.py` a model file in a child process,
`live.py` an object in the caller's process, and `imported.py` such an object in a new interpreter. `variant.py` runs
any of those with the change that `--vary` asks for. `audit_files.py` puts back the files that the runs change.
"""
