"""Follows a differing value back through the Python statements of two traced runs. It starts no process.

The visits that `record.lines` traced come in, and the lines where the difference begins go out. Read `pairs.py` first,
which lines up the two runs. `chain.py` then walks back from a line, and `picking.py` picks the sources.
"""
