"""Goes from findings to a verdict, by way of the tolerance, the allow list and the baseline.

An audit's findings come in. They go out marked as allowed or not, with the verdict. Read `verdict.py` first for the
rules, then `policy.py` for what is accepted, and `excuse.py` for when that lets differing runs pass.
"""
