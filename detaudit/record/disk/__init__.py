"""The part of following files that runs inside each Python process of a run. The rest is in `detaudit.disk`."""
