"""Audits generated programs, and judges each answer against what plain runs of the program show."""
