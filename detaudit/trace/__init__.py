"""Defines all that passes between the auditor (the `detaudit` command's process) and an audited process.

The auditor sends in a `Run`, whose plan says what to record and what to hold fixed. The recorder, which is the part of
detaudit inside the audited process, writes back a trace of events and notes. Read `plan.py` first, then `events.py` and
`sites.py`. `writer.py` and `reader.py` turn traces into files and back.
"""
