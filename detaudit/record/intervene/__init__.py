"""Changes a run on purpose, as the plan asks.

A hold keeps a known origin fixed, so that what lies behind it shows: read `pins.py` first. Provoking brings out a fault
that hides: read `provoke.py`, then `delays.py` and `thread_saves.py`. `remedies.py` tries a fix.

A new kind of hold is a module here, and a row of `HOLDS` in `plugin.py`.
"""
