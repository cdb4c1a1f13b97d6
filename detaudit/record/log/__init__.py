"""Keeps track of where each thread is, and writes events to the trace. Nothing here imports torch.

The hooks pass in a Python frame and some hashed values. Out come sites, events and notes, as `detaudit.trace` defines
them. Read `event_log.py` first, then `thread_state.py`.
"""
