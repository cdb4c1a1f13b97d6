"""Decides, between two steps, how deeply the next is recorded (`depths.py`) and whether there is one (`stops.py`).

`watch/steps.py` calls both at the end of each step. They go by the plan, and by signals from the auditor and other
ranks.
"""
