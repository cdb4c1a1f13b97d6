import compileall
import functools
import gc
import os
import sys
from pathlib import Path

import preload
import pytest
from simulation import SIMULATED

# Tests run side by side, and OpenMP threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each audit through the Python API would start two interpreters. The tests of that pass `fresh=True`.
os.environ.setdefault("DETAUDIT_FRESH", "0")


def pytest_addoption(parser):
    parser.addoption(
        "--no-preload", action="store_true", help="give every run a new interpreter; see tests/helpers/preload.py"
    )


def pytest_configure(config):
    preload.enabled = not config.getoption("--no-preload")


def pytest_sessionstart():
    # Under PYTHONDONTWRITEBYTECODE, each of the hundreds of launches would compile these anew.
    for folder in ("detaudit", "tests/helpers"):
        compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Collection imports torch, whose objects every later search for garbage would have to walk.
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(sys, "dont_write_bytecode", False)  # or else each session rewrites every assert anew
            return (yield)
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(20_000)  # traces make many objects and few cycles


@pytest.fixture(scope="module", autouse=True)
def _what_earlier_files_imported_is_not_searched_for_garbage():
    gc.collect()
    gc.freeze()


@pytest.fixture
def thawed_heap():
    """The heap as most programs have it: the garbage collector lists every object."""
    gc.unfreeze()
    yield
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _originals_stay_out_of_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("DETAUDIT_ORIGINALS", str(tmp_path_factory.mktemp("originals")))
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A folder with a short name. A loader's workers put a socket below it, whose path may have only 107 bytes."""
    return tmp_path_factory.mktemp("test")


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working folder, beside the temporary folder, the originals and the caches of what runs in it."""
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("DETAUDIT_ORIGINALS", str(tmp_path / "originals"))
    return tmp_path / "work"


@pytest.fixture
def start(work):
    """Makes a `Program` in the working folder. Keywords are those of its `FilePolicy`."""
    from file_support import Program

    from detaudit.workloads.audit_files import FilePolicy

    programs = []

    def make(text, **policy):
        programs.append(Program(work.parent, text, FilePolicy(**policy)))
        return programs[-1]

    yield make
    for program in programs:
        program.close()


@pytest.fixture(params=["", "this is a test"], ids=["kernel", "python"])
def why_no_filter(request):
    """Runs a test with each way of following files."""
    return request.param


def pytest_itemcollected(item):
    # `make test-cuda` picks its passes by these marks, since `-m` cannot compare numbers.
    if item.get_closest_marker("gpu"):
        item.add_marker({1: "one_gpu", 2: "two_gpus"}.get(_devices_needed(item), "more_gpus"))


def _devices_needed(item):
    return max(marker.kwargs.get("count", 1) for marker in item.iter_markers("gpu"))


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu"):
        _require_devices(item)
    needs = [name for marker in item.iter_markers("needs") for name in marker.args]
    for name in needs:
        if not _has(name):
            pytest.skip(f"torch {torch.__version__} has no {name}")


def _require_devices(item):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    count = _devices_needed(item)
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA devices")
    if SIMULATED and (marker := item.get_closest_marker("not_simulated")):
        pytest.skip(f"the simulated runtime lacks {marker.args[0]}")
    if not SIMULATED and (marker := item.get_closest_marker("only_simulated")):
        pytest.skip(f"needs the simulated runtime, to {marker.args[0]}")


@functools.cache
def _has(name):
    """What tests may ask for with the mark `needs`, since only some releases of torch have it."""
    import torch

    if name == "looking inside":
        import torch._inductor.compile_fx

        from detaudit.features import INSIDE

        return not INSIDE.missing()
    if name == "plain paths":
        from detaudit.features import PLAIN_PATHS

        return not PLAIN_PATHS.missing()
    owner, attribute = {
        "fp32_precision": (torch.backends.cudnn, "conv"),
        "state for each backward pass": (torch._C, "_remove_obj_from_tls"),
        "TorchScript": (torch.jit, "script"),
    }[name]
    return hasattr(owner, attribute)


@pytest.fixture
def racy_kernels():
    import planted

    library = planted.racy_kernels()
    yield
    library._destroy()


@pytest.fixture
def own_waits_show(monkeypatch):
    """Has `torch.cuda.set_sync_debug_mode` report the recorder's waits too, which it otherwise hides."""
    monkeypatch.setattr("detaudit.record.internals._SyncCheck.is_in_use", lambda _: False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def one_thread():
    from drop_in_calls import threads

    with threads(1):
        yield
