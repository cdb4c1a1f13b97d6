"""What is known in advance about torch's ops: which can vary, on which device, why, and what helps.

This package is mostly data, and nothing in it imports torch. Read `known.py` first for the form of a row. The
`rows_*.py` files hold the rows, and `table.py` looks them up.
"""
