"""Compares what two runs have printed and written.

In come two `Written` records. Out goes a `WrittenTally`, with counts and the mismatches. Read `runs.py` first.
The runs are of one setup, so their texts must be equal. `vary/output` adds what two setups need.
"""
