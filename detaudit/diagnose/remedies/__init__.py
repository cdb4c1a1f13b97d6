"""Implements --fix: tries remedies, least invasive first, and keeps the smallest set with which all runs are identical.

The drafts of an audit's findings come in, and the findings go out with their fixes. `trials.py` makes the runs, and is
the file to read first. `candidates.py` says what to try, and `cost.py` measures what a working fix costs.
"""
