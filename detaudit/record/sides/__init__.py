"""The part of `--vary` that runs in the audited process: it compares the values of two setups, the "sides".

In comes a `SideRun`, which says which side this is and what to compare. The first side keeps its tensors on disk. The
second side compares its own with those, and may go on with the first side's values, so that whatever differs next comes
from the code in between. Out goes a `Sheet`, the file in which each process lists its results and its differences
("deltas") for the auditor. Those types are in `trace/sides.py`.

Read `meeting.py` first, then `calls.py`. `side.py` puts the parts together.
"""
