"""Follows values through the user's own Python lines, holds them there, and tries edits. Imports no torch."""
