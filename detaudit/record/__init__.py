"""The recorder: the part of detaudit that runs inside an audited process.

It is given a `Run` (see `detaudit.trace.plan`), which says how much to record and which origins to hold fixed. It
writes one trace for each process, with hashes of the values that it sees.

Each subject, such as random generators or compiled code, is a plugin: see `plugins.py`, and the `plugin.py` of the
subject's package. Start with `boot.py`. Then read `process/process.py`, which has the table of the plugins that need no
torch, and `recorder.py`, which has the table of the others. `core.py` builds the parts that those share.

Most parts have an `install(undo)` method. `undo` is an `ExitStack` that takes the part's hooks out again.
"""
