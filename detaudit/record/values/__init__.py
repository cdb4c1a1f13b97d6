"""Fingerprints tensors, stores them, and measures how far apart two are."""
