"""Hashes tensors, stores them, and measures how far apart two of them are.

Tensors come in from the hooks. Out come the values that events hold, files in the store that later runs read, and notes
on the size of differences. Read `fingerprints.py` first.
"""
