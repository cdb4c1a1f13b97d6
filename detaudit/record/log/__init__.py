"""Knows where each thread is, and writes events down. Nothing here imports torch."""
