"""What an origin is, and the table of what can cause one. Nothing here starts a run.

An origin is a place where two runs start to differ. Origins come in from `compare`. For each, there go out the causes
that it may have, the holds that keep it fixed, the words of its finding and the edit that would cure it.

Read `origin.py` first, then `pattern.py` for the form of a row, then `table.py` for the rows. The rows refer to
`holds.py`, `wording.py` and `edits.py`. `streams.py`, `shared.py` and `source.py` each serve one kind of origin.
"""
