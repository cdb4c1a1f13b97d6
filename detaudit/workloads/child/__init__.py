"""Runs in the model's process: loading the model, making its inputs, and its loops."""
