"""The part of `--vary` that runs in the audited process: it compares the values of two setups, called sides.

In comes a `SideRun`, which says which side this is and what to compare. The first side saves its tensors on disk. The
second side compares its own with those. It may go on with the first side's values, so that whatever differs next comes
from the code in between. Out goes a `ProcessRecord`, which lists a process's results and differences for the auditor.
Those types are in `trace/sides.py`.

Read `comparer.py` first, then `calls.py`. `side.py` puts the parts together.
"""
