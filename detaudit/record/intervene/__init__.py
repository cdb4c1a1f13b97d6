"""Changes a run on purpose: holds, provoking, and the remedies of a trial."""
