"""Follows what the runs of an audit do to files, and puts the files back.

`watch` learns of each change before it happens, and pauses the program meanwhile. `restore` notes the change in a
journal, keeps the original, and later restores it. Read `supervisor.py` first: it connects the two. The other modules
here are shared by both, and by the audited processes.
"""
