"""Follows a differing value back through the Python statements of two traced runs. It starts no process.

The visits that `record.lines` traced come in, and the lines where the difference begins go out. A visit is one
execution of a statement. Read the files in this order:

1. `pairs.py` lines up the visits of the two runs.
2. `links.py` says which visits and statements may have fed another.
3. `backtrack.py` walks back along those links.
4. `chain.py` decides where that walk starts, and has its result.
5. `picking.py` picks the sources from that result.
"""
