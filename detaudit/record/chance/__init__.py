"""Brings out differences that a few runs may miss by chance: an unseeded draw, and the order of a small set.

For draws, read `extremes.py` first. It gets each unseeded draw from `record/random`, notes it in the trace, and says
whether this run is to force it. `python_draws.py` and `torch_draws.py` do the forcing. `sets.py` stands alone: it
writes down the sets that a run iterates over, for the auditor to choose hash seeds from.
"""
