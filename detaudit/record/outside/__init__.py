"""Records what a program prints, and what it takes from outside to label a run: times, gauges and made-up names.

`printing.py` writes down the printed text with its lines. `clock.py` intercepts each reading, and `readings.py` logs it
or replaces it with an earlier run's. Read `readings.py` before `clock.py`.
"""
