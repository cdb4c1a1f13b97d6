"""Follows the process itself: its threads, children, saves, signals and exit. Nothing here imports torch.

Read `process.py` first. Its `Process` takes a `Run`, opens the trace, and installs every part that works without torch.
The `Recorder` adds the rest once torch is loaded.
"""
