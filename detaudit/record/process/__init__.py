"""Follows the process itself: its threads, children, saves, signals and exit. Nothing here imports torch.

Read `process.py` first. Its `Process` takes a `Run`, opens the trace, and installs the plugins that need no torch.
The `Recorder` joins them once torch is loaded.
"""
