"""Joins blocks of program text, and keeps track of the lines that carry a `#@tag`."""

import re
import textwrap
from collections import defaultdict

IMPORTS = {
    "copy": "import copy",
    "csv": "import csv",
    "datetime": "import datetime",
    "glob": "import glob",
    "json": "import json",
    "logging": "import logging",
    "multiprocessing": "import multiprocessing",
    "os": "import os",
    "pickle": "import pickle",
    "queue": "import queue",
    "random": "import random",
    "resource": "import resource",
    "sqlite3": "import sqlite3",
    "subprocess": "import subprocess",
    "sys": "import sys",
    "tempfile": "import tempfile",
    "threading": "import threading",
    "time": "import time",
    "uuid": "import uuid",
    "futures": "from concurrent import futures",
    "h5py": "import h5py",
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    "safetensors": "import safetensors.torch",
    "torch": "import torch",
    "dist": "import torch.distributed as dist",
    "tqdm": "import tqdm",
    "Figure": "from matplotlib.figure import Figure",
    "nn": "from torch import nn",
    "checkpointing": "from torch.utils import checkpoint as checkpointing",
    "SummaryWriter": "from torch.utils.tensorboard import SummaryWriter",
}


def fill(template: str, **slots: str) -> str:
    """Puts each slot's block in place of the line `$slot`, at that line's indentation."""
    lines = []
    for line in textwrap.dedent(template).strip("\n").rstrip().splitlines():
        if slot := re.fullmatch(r"( *)\$(\w+)", line):
            lines += textwrap.indent(slots[slot[2]], slot[1]).splitlines()
        else:
            lines.append(line)
    return "\n".join(lines)


def when(condition: object, template: str, **slots: str) -> str:
    return fill(template, **slots) if condition else ""


def finish(definitions: list[str]) -> tuple[str, defaultdict[str, set[int]]]:
    """Returns the program with the imports that it needs and no tags, and the line numbers of each tag."""
    body = "\n\n\n".join(block for block in definitions if block)
    imports = [line for name, line in IMPORTS.items() if re.search(rf"(?<![\w.]){name}[.(]", body)]
    # Searching torch's own objects for garbage is a third of the time of each launch.
    imports = ["import gc", "gc.disable()", *imports, "gc.freeze()", "gc.enable()"]
    lines = []
    tagged: defaultdict[str, set[int]] = defaultdict(set)
    for number, line in enumerate([*imports, "", *body.splitlines()], 1):
        code, *tags = line.split("#@")
        lines.append(code.rstrip())
        for tag in tags:
            tagged[tag.strip()].add(number)
    return "\n".join(lines) + "\n", tagged
