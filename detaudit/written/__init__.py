"""What a run has printed and written, and how it ended.

In come a run's log, its printout and the files that it left. Out goes a `Written`, which `compare.written` takes.
Read `record.py` first.
"""
