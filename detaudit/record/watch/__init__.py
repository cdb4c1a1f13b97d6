"""Hooks into torch: ops, modules, backward passes, steps and results."""
