"""Hooks into torch, and turns ops, module calls, backward passes, steps and results into events.

Calls of the program come in, and events go out to the `EventLog`. For ops, read `dispatch.py` and then `ops.py`.
`modules.py` and `backward.py` record layers, and `results.py` the values that the verdict depends on.

`dispatch.py`, `ops.py`, `attribution.py`, `modules.py` and `backward.py` run for each op, module call or autograd node.
Each further Python call there slows every audit, so some of their functions are long on purpose.
"""
