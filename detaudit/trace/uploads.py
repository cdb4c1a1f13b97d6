"""The folder in which an audit's processes keep what they would have uploaded, and tell the auditor of it."""

UPLOADS_VARIABLE = "DETAUDIT_UPLOADS"  # names the folder; without it, uploads go out
FLAG = "--allow-uploads"

STORES = "stores"  # has a folder for each tracker
USED = "used"  # has an empty file, named for the tracker, for each that was kept offline
REFUSAL = "refusal"  # has the message of the first upload that was stopped
