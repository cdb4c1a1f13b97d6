"""The rules that keep the tree readable and `make quick` quick."""

import multiprocessing
import os
import subprocess
import sys

import pytest
from support import ROOT

MOST_FILES = 20


def crowded(top):
    """Hidden files and caches do not count, which leaves what git tracks without having to start it."""
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        if sum(not name.startswith(".") for name in files) > MOST_FILES:
            yield folder


@pytest.mark.parametrize("top", ["detaudit", "tests"])
def test_no_folder_is_a_heap_of_files(top):
    assert (ROOT / top).is_dir() and list(crowded(ROOT / top)) == []


def test_a_heap_is_noticed_unless_it_is_a_cache(tmp_path):
    for name, count in (("full", MOST_FILES), ("full/heap", MOST_FILES + 1), ("__pycache__", MOST_FILES + 1)):
        (tmp_path / name).mkdir()
        for number in range(count):
            (tmp_path / name / f"{number}.py").touch()
    assert list(crowded(tmp_path)) == [str(tmp_path / "full" / "heap")]


STARTS = {
    "subprocess": lambda: subprocess.run([sys.executable, "-c", ""]),
    "system": lambda: os.system("true"),
    "posix_spawn": lambda: os.posix_spawnp("true", ["true"], {}),
    "fork": lambda: os.fork() or os._exit(0),
    "multiprocessing fork": lambda: multiprocessing.get_context("fork").Process().start(),
    "multiprocessing spawn": lambda: multiprocessing.get_context("spawn").Process().start(),
}


@pytest.mark.parametrize("way", STARTS)
def test_a_unit_test_that_starts_a_process_fails(way, refused_processes):
    with pytest.raises(pytest.fail.Exception, match="may not start a process"):
        STARTS[way]()
    assert refused_processes
    refused_processes.clear()
