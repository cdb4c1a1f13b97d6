"""Reads pickles without running any code that they name.

`loading.py` unpickles with an inert stand-in for every class and function. `walking.py` turns the result into parts,
with `ndarrays.py` and `tensors.py` to rebuild the arrays. Read `inert.py` first.
"""
