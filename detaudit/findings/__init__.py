"""Turns what comparisons and experiments showed into the parts of a report. It starts no process.

In come rounds and their origins. Out go findings, the layer table, the coverage, and the reasons why equal runs are no
pass. Read `suspects.py` first, which picks the origins to act on, and then `drafts.py`, which words them as findings.
"""
