"""Brings the files that earlier releases have stored up to the current form. No other code knows the old forms.

In comes the raw JSON or YAML of a spec, report, baseline or recording, with its version. Out goes the same data as this
release would have written it, which the reader then validates. Read `formats.py` first.
"""
