"""Compiled code: torch.compile graphs, the kernels inside them, and autotuners. Inductor's private API is used here."""
