"""Compares a workload with a variant of it: is it rounding, or a different computation, and where?"""
