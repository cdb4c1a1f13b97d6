"""The recorder: the part of detaudit that runs inside an audited process.

It is given a `Run` (see `detaudit.trace.plan`), which says how much to record and which origins to hold fixed. It
writes one trace for each process, with hashes of the values that it sees. Start with `boot.py`, then read
`process/process.py`, which needs no torch, and `recorder.py`, which hooks into torch.

Most parts have an `install(undo)` method. `undo` is an `ExitStack` that takes the part's hooks out again.
"""
