"""Reads what a file holds, apart from bookkeeping such as dates, compression and the order of members.

Two runs can save the same content as different bytes. So a file is turned into a sequence of named parts, which are
text, bytes or arrays, and those are compared. Nothing here imports torch, or runs code that a file names.

Read `reading.py` first, which takes a path and yields the file's parts. It hands the bytes, as a blob (`blobs.py`), to
one of the readers in `formats`. `parts.py` compares and shows the parts.
"""
