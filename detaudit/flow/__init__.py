"""Follows a value back through the lines that two runs have traced. It starts nothing."""
