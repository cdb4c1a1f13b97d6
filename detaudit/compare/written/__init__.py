"""Compares what two runs have printed and written.

In come two `Written` records. Out goes a `WrittenTally`, with counts and the mismatches. Read `runs.py` first.
"""
