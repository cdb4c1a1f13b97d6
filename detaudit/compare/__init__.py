"""Compares the traces of runs. It reads files, and starts no process.

In come the traces of two runs, and what the runs printed and wrote. Out goes a `Comparison`, which says which results
differ and where the differences began. A `Round` holds the comparisons of several runs with the first. Read `traces.py`
first, then `process_pair.py` and `origins/taint.py`.

Throughout, `run` is 0 for the first run and 1 for the second. `a` and `b` are their events, and `x` and `y` their
values. A *role* is a kind of result, such as an output or a gradient. A result's site has its role in `op`.
"""
