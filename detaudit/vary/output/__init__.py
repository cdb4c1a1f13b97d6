"""Compares what two sides have printed and written. They may rightly say different things, so no text need be equal.

The output of two runs comes in, and the differences that nothing explains go out. `kept.py` holds a run's output, and
`pairs.py` lines up two of those. Read `comparison.py` first: it says what is left of each pair once times, ids and the
varied setting are set aside. Nothing here starts a run.
"""
