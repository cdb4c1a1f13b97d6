"""Follows what the runs of an audit do to files, and puts it back.

`hearing` learns of each change before it happens, and holds the program up meanwhile. `keeping` notes the change in a
journal, keeps the original, and later restores it. The modules here are shared by both, and by the audited processes.
"""
