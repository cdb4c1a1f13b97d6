"""Hooks into torch, and turns ops, module calls, backward passes, steps and results into events.

Calls of the program come in, and events go out to the `EventLog`. For ops, read `dispatch.py` and then `ops.py`.
`modules.py` and `backward.py` record layers, and `results.py` the values that the verdict depends on.
"""
