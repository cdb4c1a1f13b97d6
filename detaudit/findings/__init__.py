"""Puts what comparisons and experiments showed into the parts of a report."""
