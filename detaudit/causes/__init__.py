"""What an origin is, and the table of what can cause one.

An origin is a place where two runs start to differ. `compare` finds origins, and this package says what to do with
each: which causes it may have, how to hold it fixed, how to word its finding and which edit would cure it. Nothing here
starts a run.

Read `origin.py` first, then `pattern.py` for the form of a row, then `table.py` for the rows.
"""
