"""The files and environment variables through which the auditor and an audited process reach each other."""

from collections.abc import Mapping

FORMAT = "detaudit-trace"
VERSION = 1
# Revisions of what counts as a result. Each site has the first that records it, and two traces are compared on what
# both of their revisions hold.
WHOLE_RESULTS = 2  # added reads by libraries and in modules, pickles, and what a result holds beside tensors
REPLAYS = 3  # put the events of a graph's replays in place of those of its capture
DELIVERIES = 4  # added what a collective delivers
WHOLE_SAVES = 5  # put among a save's values those that had been set apart by their names, and added what is written
REVISION = WHOLE_SAVES  # the latest

# In a run's folder.
SUFFIX = ".jsonl"  # a trace, for each process
STOPPED = ".stopped"  # an empty file for each process that was ended by --steps
FAILED = ".failed"  # a file for each process in which the recorder raised an error, with the traceback
UNRECORDED = ".unrecorded"  # a file for each Python process that the recorder did not reach, with its command

# record/startup/sitecustomize.py must run on any Python, so it spells out the first two.
PLAN_VARIABLE = "DETAUDIT_PLAN"  # the file that holds the `Run`
FOLDER_VARIABLE = "DETAUDIT_FOLDER"  # the run's folder
PARENT_VARIABLE = "DETAUDIT_PARENT"  # the name of the process that started this one
LAUNCH_VARIABLE = "DETAUDIT_LAUNCH"  # the lines that started this process and its ancestors
HASH_SEED_VARIABLE = "PYTHONHASHSEED"


def is_fixed_hash_seed(environment: Mapping[str, str]) -> bool:
    return environment.get(HASH_SEED_VARIABLE, "") not in ("", "random")
