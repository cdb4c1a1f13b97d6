"""Runs the experiments of an audit: repeating runs, holding origins fixed, and trying fixes.

A workload and a plan come in. `repeat.py` makes the runs that decide the verdict, `diagnosis.py` finds the origins of
their differences, and `describe.py` returns the report. `runner.py` starts the runs for all of them. Read
`diagnosis.py` first, and then `search.py`.
"""
