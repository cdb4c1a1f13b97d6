"""What the audited processes do to files. Nothing here imports torch."""
