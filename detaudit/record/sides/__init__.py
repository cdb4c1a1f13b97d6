"""Compares values between two sides, in the audited process: the first keeps them, and the second meets them."""
