"""Judges calls against the table of known ops, and runs CUDA programs on the CPU."""
