"""Each child process is told its own launch, by which the runs' processes are paired."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from detaudit.record.log.event_log import EventLog
from detaudit.record.process.launches import Launches
from detaudit.trace.names import LAUNCH_VARIABLE
from detaudit.trace.plan import Run

PRINT_LAUNCH = ["/bin/sh", "-c", f'echo "${LAUNCH_VARIABLE}"']
LONGEST_WAIT_S = 5


@pytest.fixture(autouse=True)
def launches(tmp_path):
    log = EventLog(Run(folder=str(tmp_path), store=str(tmp_path)))
    with ExitStack() as undo:
        Launches(log).install(undo)
        yield
    os.unsetenv(LAUNCH_VARIABLE)


def launch_of_child(**options):
    return subprocess.check_output(PRINT_LAUNCH, text=True, **options).strip()


class PausingFolder:
    """A working directory that pauses Popen when it asks for the path, just before the child is started."""

    def __init__(self, pause):
        self.pause = pause

    def __fspath__(self):
        self.pause()
        return "/"


@pytest.mark.parametrize("options", [{}, {"env": {}}], ids=["inherited", "given"])
def test_a_launch_keeps_its_name_while_another_thread_launches(options):
    is_paused = threading.Event()
    other_has_ended = threading.Event()

    def pause():
        is_paused.set()
        # The other thread may have to wait for this one, so this gives up.
        other_has_ended.wait(0.2)

    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(launch_of_child, cwd=PausingFolder(pause))
        assert is_paused.wait(LONGEST_WAIT_S), paused.result()
        other = launch_of_child(**options)
        other_has_ended.set()
    assert paused.result().endswith("#1")
    assert other.endswith("#2")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_can_launch_though_another_thread_was_launching():
    is_paused = threading.Event()
    has_forked = threading.Event()

    def pause():
        is_paused.set()
        has_forked.wait(LONGEST_WAIT_S)

    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(launch_of_child, cwd=PausingFolder(pause))
        assert is_paused.wait(LONGEST_WAIT_S), paused.result()
        pid = os.fork()
        if pid == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(LONGEST_WAIT_S)
                launch_of_child()
                os._exit(0)
            finally:
                os._exit(1)
        has_forked.set()
    _, status = os.waitpid(pid, 0)
    assert status == 0
