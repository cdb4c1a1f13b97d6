"""Learns of each change to a file before it happens, and pauses the process until the change is allowed.

System calls or messages come in, and each goes out as a `FileChange`. Read `kernel.py` first: it receives calls through
a seccomp filter. `server.py` receives what Python processes report themselves, which is the fallback without a filter.
`inotify.py` tells afterwards when a file is closed.
"""
