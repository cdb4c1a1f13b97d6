"""Keeps what a change would destroy, and puts it back. It runs in the auditor alone."""
