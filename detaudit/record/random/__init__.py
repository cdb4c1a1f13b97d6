"""Follows random generators and their seeds."""
