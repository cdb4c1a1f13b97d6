"""What is known in advance about torch's ops: which can vary, on which device, why, and what helps.

This package is mostly data, and nothing in it imports torch. Read `known.py` first for the form of a row. The
`rows_*.py` files hold the rows, `table.py` looks them up by op, and `explain.py` puts them into words.

Three tables stand apart from the rows: ops with scratch memory (`scratch.py`), the GPUs that a forecast can assume
(`gpus.py`), and torch's errors on a machine without CUDA (`cuda_errors.py`). `rounding.py` says how large a
difference may be and still count as rounding.
"""
