"""Follows the process itself: its threads, children, saves and printed text. Nothing here imports torch."""
