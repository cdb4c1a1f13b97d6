"""One reader for each file format.

A reader takes a blob and yields its parts. It raises an error on whatever it does not understand, and the file is then
compared by its bytes. Read `table.py` first, which picks the reader.
"""
