"""Follows the random generators of torch, NumPy and `random`, and how each was seeded.

In come the program's calls that seed a generator or draw from one. Out go the generators' states, as parts of events,
and notes on generators that threads share. Where the plan holds a generator, its seed is replaced here.

Read `seeds.py` first, since all other files use it. Each library has a file of its own, and those of NumPy and `random`
record their draws through `draws.py`.
"""
