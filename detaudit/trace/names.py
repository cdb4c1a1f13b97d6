"""The files and environment variables through which the auditor and an audited process reach each other."""

from collections.abc import Mapping

FORMAT = "detaudit-trace"
VERSION = 1
# What counts as a result has grown over time, and each such change is a numbered "revision". A site carries the first
# revision that records it, and two traces are compared only on what both of their revisions record.
# Revision 2 added reads by libraries and inside modules, pickles, and what a result holds beside tensors.
WHOLE_RESULTS = 2
# Revision 3 records the replays of a CUDA graph instead of its capture.
REPLAYS = 3
# Revision 4 added the outputs of collectives.
DELIVERIES = 4
# Revision 5 added what is written, and put among a save's values those that had been set apart by their names.
WHOLE_SAVES = 5
REVISION = WHOLE_SAVES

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


def is_fixed_hash_seed(environment: Mapping[str, str]) -> bool:
    return environment.get(HASH_SEED_VARIABLE, "") not in ("", "random")
