"""Turns flags, a YAML file or keyword arguments into validated, immutable specs. A spec is one audit's settings.

Mistakes come out together as one UsageError, each with its flag or its line. Read `model.py` first for the keys, and
then `load.py` for how they are read and checked.
"""
