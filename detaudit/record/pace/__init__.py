"""Decides, between two steps, how deep the next is recorded and whether there is one."""
