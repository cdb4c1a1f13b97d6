"""Reads pickles without running them: `loading` builds inert objects, and `walking` turns those into parts."""
