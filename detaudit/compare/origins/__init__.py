"""Finds the origins: the places where two runs start to differ.

In come the events of two runs. Out go the `Origin`s, and for each differing value the origins that reach it. `taint.py`
follows the events that have a fixed order, `pools.py` those of threads and pools, and `noted.py` adds what only the
recorder's notes show. Read `taint.py` first.
"""
