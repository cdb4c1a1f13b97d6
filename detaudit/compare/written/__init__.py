"""Compares what two runs have printed and written."""
