"""Compares the traces of runs. It reads files, and starts nothing."""
