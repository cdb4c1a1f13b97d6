"""The conditions of the table of known ops, evaluated on the real arguments of a call.

A condition is a function that takes a `Call`, and returns a `Risk` or None. Read `call.py` first, which defines both.
The files for families of ops each end in tables, such as `CUDA`, that map the names of ops to conditions.
`collisions.py` and `backends.py` are their helpers.
"""
