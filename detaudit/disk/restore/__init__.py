"""Keeps what a change would destroy, and puts it back. It runs in the auditor alone.

Each `FileChange` comes in before it happens. Read `keeper.py` first: it notes the path in the journal (`journal.py`)
and saves the original (`originals.py`). `rollback.py` undoes the changes after a run, and `recovery.py` after a crash.
`folder_copy.py` is the fallback for when the kernel does not report changes.
"""
