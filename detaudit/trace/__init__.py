"""All that crosses between the auditor and an audited process: plans go in, and events and notes come out."""
