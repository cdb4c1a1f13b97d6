"""From findings to a verdict: tolerances, the allow list and the baseline."""
