"""Compares what two sides have printed and written. They may rightly say different things, so no text need be equal.

`kept` holds a run's output, `pairs` lines up two of those, and `comparison` says what is left of each pair once the
labels are set aside. Nothing here starts a run.
"""
