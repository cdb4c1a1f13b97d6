"""Compares what two sides have printed and written, where `compare/written` does not suffice.

That package compares runs of one setup, whose texts must be equal line by line. Two setups may rightly say different
things: they show the varied setting, round their numbers differently, and may divide or resume their work. So this
package adds two things: items are paired by step and by line of code, and the numbers in a text are compared by value.
Labels, the allow list and the tally are those of `compare/written/tally.py`.

The output of two runs comes in, and the differences that nothing explains go out. `kept.py` holds a run's output, and
`pairs.py` lines up two of those. Read `comparison.py` first: it says what is left of each pair once times, ids and the
varied setting are set aside. Nothing here starts a run.
"""
