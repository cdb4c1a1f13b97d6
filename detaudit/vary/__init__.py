"""Implements --vary: compares a workload with a variant of it, and says where they differ and whether it is rounding.

The two setups are called sides. A runner and a `Variant` come in, and `Observations` go out, which `audit.py` judges as
it does any others. A tensor that differs between the sides is a `Delta` (see trace/sides.py).

Read `two_setups.py` first, for the order of work, and then `search.py`. `sides.py` makes the runs, `align.py` matches
their steps, `written.py` judges what they print and write, and `describe.py` sums up.
"""
