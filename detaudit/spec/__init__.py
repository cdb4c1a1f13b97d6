"""Flags and YAML, turned into one validated, immutable spec."""
