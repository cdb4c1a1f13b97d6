"""The part that lives in the audited process: hooks, fingerprints and holds."""
