"""The file formats of a report.

Each renderer turns a list of reports into text with its `dumps`. Read `table.py` first, which lists them.
"""
