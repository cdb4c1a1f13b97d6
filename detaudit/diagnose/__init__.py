"""The experiments: repeating runs, holding origins fixed, and trying remedies."""
