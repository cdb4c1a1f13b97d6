"""The files and environment variables through which the auditor and an audited process reach each other."""

from collections.abc import Mapping

FORMAT = "detaudit-trace"

# These are the suffixes of the files in a run's folder. Each process writes one trace.
SUFFIX = ".jsonl"
# A process that was ended by --steps leaves an empty file.
STOPPED = ".stopped"
# A process in which the recorder raised an error leaves the traceback.
FAILED = ".failed"
# A Python process that the recorder did not reach leaves its command.
UNRECORDED = ".unrecorded"

# These two name the file with the pickled `Run`, and the run's folder. record/startup/sitecustomize.py must run on any
# Python, so it spells them out instead of importing them.
PLAN_VARIABLE = "DETAUDIT_PLAN"
FOLDER_VARIABLE = "DETAUDIT_FOLDER"
# These two hold the name of the parent process, and the lines that started this process and its ancestors.
PARENT_VARIABLE = "DETAUDIT_PARENT"
LAUNCH_VARIABLE = "DETAUDIT_LAUNCH"
HASH_SEED_VARIABLE = "PYTHONHASHSEED"

# This names the folder in which processes keep what they would have uploaded. Without it, uploads go out as usual.
UPLOADS_VARIABLE = "DETAUDIT_UPLOADS"
UPLOADS_FLAG = "--allow-uploads"
# The next three are inside that folder. STORES has a subfolder for each experiment tracker.
STORES = "stores"
# USED has an empty file for each tracker that was kept offline, named after the tracker.
USED = "used"
# REFUSAL has the message of the first upload that was stopped.
REFUSAL = "refusal"


def is_fixed_hash_seed(environment: Mapping[str, str]) -> bool:
    return environment.get(HASH_SEED_VARIABLE, "") not in ("", "random")
