"""Hashes tensors on the device where they live."""
