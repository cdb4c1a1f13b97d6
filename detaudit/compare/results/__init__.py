"""Compares the results inside torch.

In come the result events of two runs. `ordered`, `pooled` and `unpaired` pair them and gather what is known of each one
that is not equal. `rules` alone says whether it counts. Out go an account and the `Differences`.
Read `rules.py` first.
"""
