"""Implements --vary: compares a workload with a variant of it, and says where they differ and whether it is rounding.

The two setups are called sides. A runner and a `Variant` come in, and a `Report` goes out. A tensor that differs
between the sides is a `Delta` (see trace/sides.py). Read `audit.py` first, for the order of work, and then `search.py`.
`launch.py` makes the runs, `align.py` matches their steps, and `written.py` judges what they print and write.
"""
