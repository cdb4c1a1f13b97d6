"""The report's data, and the code that shows it.

A finished `Report` comes in, and text goes out. Read `model.py` first for the data. `wording.py`, `differences.py`,
`sides.py` and `phrases.py` make the sentences that all formats share. `terminal.py` prints them, and `formats` writes
files. `public.py` has the report that the Python API hands to the user, which can show itself.
"""
