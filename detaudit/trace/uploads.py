"""The folder in which an audit's processes keep what they would have uploaded, and tell the auditor of it."""

# This variable names the folder. Without it, uploads go out as usual.
UPLOADS_VARIABLE = "DETAUDIT_UPLOADS"
FLAG = "--allow-uploads"

# These are inside the folder. STORES has a subfolder for each experiment tracker.
STORES = "stores"
# USED has an empty file for each tracker that was kept offline, named after the tracker.
USED = "used"
# REFUSAL has the message of the first upload that was stopped.
REFUSAL = "refusal"
