"""Finds where and why two seeded PyTorch runs disagree."""

__version__ = "0.1.0"
