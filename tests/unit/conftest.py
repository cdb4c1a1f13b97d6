"""A unit test starts no process. One that needs to belongs in `audits`, `commands` or `slow`."""

import sys
from multiprocessing import util

import numpy.testing  # noqa: F401  An older one starts a process as it is imported.
import pytest

# multiprocessing spawns by a way that Python does not audit, so it gets an event of our own.
SPAWN = "multiprocessing.spawn"
STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.system", "os.exec", "os.posix_spawn", "os.spawn", SPAWN}
_watching = []


def _refuse_processes(event, args):
    if _watching and event in STARTS:
        _watching[-1].append(event)
        pytest.fail(f"a unit test may not start a process, but this one tried {event}")


sys.addaudithook(_refuse_processes)


@pytest.fixture(scope="module", autouse=True)
def _attempts():
    """Has the scope of a module, so that it is set up before the module's own fixtures and watches them too."""
    _watching.append([])
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(util, "spawnv_passfds", lambda *args: sys.audit(SPAWN))
        yield _watching[-1]
    _watching.pop()


@pytest.fixture(autouse=True)
def refused_processes(request, _attempts):
    """Fails the test even if the refusal was caught, or happened in another thread."""
    if request.node.get_closest_marker("gpu"):  # CUDA may start its compilers; `make quick` leaves these tests out
        _watching.pop()
        request.addfinalizer(lambda: _watching.append(_attempts))
    yield _attempts
    tried = _attempts.copy()
    _attempts.clear()
    assert not tried, "a unit test may not start a process"
