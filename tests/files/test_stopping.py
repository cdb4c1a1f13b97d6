"""`--steps` lets every write finish, and still ends a program that would go on."""

import textwrap
import zipfile

import pytest
from support import detaudit, write

# The grace lasts until a save has begun and then runs out at once, so no test has to wait for it or beat it.
STOPPING = """
    import multiprocessing
    from detaudit.disk import saves
    from detaudit.record.disk import ending
    from detaudit.record.disk.watch import DiskWatch
    ending.GRACE_S = 1000
    begun = multiprocessing.Event()
    def stop():
        DiskWatch.current.ending.first_step_ended()
        stop_later()
    def stop_later():
        DiskWatch.current.ending.stop()
        sys.exit()
    def save(name="last", mode="wb"):
        with open(name, mode) as file:
            ending.GRACE_S = 0
            begun.set()
            time.sleep(0.5)
            file.write(b"whole" if "b" in mode else "whole")
    def for_ever(action=lambda: time.sleep(1)):
        while True:
            action()
    def in_background(kind, target=save, **options):
        DiskWatch.current.ending.first_step_ended()
        kind(target=target, **options).start()
        begun.wait()
"""


@pytest.fixture
def stopped(start):
    def run(text):
        program = start(textwrap.dedent(STOPPING) + textwrap.dedent(text), restores=False)
        program.run()
        return program

    return run


@pytest.mark.parametrize(
    "text",
    [
        "try: stop()\nfinally: save()",
        "try: stop()\nfinally: save(mode='w')",
        "try: stop()\nfinally: save(mode='ab')",
        "try: stop()\nexcept SystemExit: save(), for_ever()",
        "in_background(threading.Thread, daemon=True), stop_later()",
        "in_background(threading.Thread, lambda: for_ever(save)), stop_later()",
        "in_background(multiprocessing.Process, daemon=True), stop_later()",
        "in_background(multiprocessing.Process), os._exit(0)",
        "subprocess.Popen('exec 3> last; echo; sleep 0.5; printf whole >&3; exec 3>&-; sleep 600', shell=True,"
        " stdout=-1).stdout.readline(), stop()",
    ],
)
def test_a_write_in_progress_is_finished(stopped, work, text):
    program = stopped(text)
    assert (work / "last").read_text() == "whole" and not program.remarks


@pytest.mark.long
def test_the_time_spent_saving_does_not_count_against_the_next_file(stopped, work):
    text = """
        ending.GRACE_S = 2
        DiskWatch.current.ending.first_step_ended()
        def save_both():
            with open("first", "wb"):
                begun.set()
                time.sleep(2.5)
            Path("last").write_text("whole")
        threading.Thread(target=save_both).start(), begun.wait(), stop_later()
    """
    stopped(text)
    assert (work / "last").read_text() == "whole"


@pytest.mark.parametrize(
    "text",
    [
        "threading.Thread(target=for_ever).start(), stop()",
        "try: stop()\nexcept SystemExit: for_ever(lambda: print('on', file=log, flush=True) or time.sleep(0.01))",
        "try: stop()\nexcept SystemExit: for_ever(lambda: Path('beat').write_text('on'))",
    ],
)
def test_a_program_that_would_go_on_is_ended_and_its_log_is_not_waited_for(stopped, work, text):
    start = "ending.GRACE_S, saves.QUIET_S, saves.STALLED_S = 0.1, 1000, 1000\nlog = open('log', 'w')\n"
    program = stopped(f"{start}log.write('begun')\n{text}")
    assert (work / "log").read_text().startswith("begun") and not program.remarks


def test_a_write_that_never_ends_is_given_up_and_named(stopped, work):
    (work / "last").write_text("old")
    text = """
        try:
            stop()
        finally:
            with open("last", "wb"):
                saves.STALLED_S = 0
                for_ever()
    """
    remarks = stopped(text).remarks
    assert "still writing last, which may be incomplete" in remarks and "the original is kept as" in remarks


def test_steps_are_counted_after_a_failed_update_and_the_final_native_save_is_whole(tmp_path):
    program = """
    from detaudit.record.disk import ending
    ending.GRACE_S = 1000
    class Slow:
        def __reduce__(self):
            ending.GRACE_S = 0
            time.sleep(1)
            return int, ()
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    try:
        for attempt in range(1, 20):
            model(torch.ones(2)).sum().backward()
            try:
                optimizer.step((lambda: 1 / 0) if attempt == 2 else None)
            except ZeroDivisionError:
                pass
    finally:
        open("attempts", "w").write(str(attempt))
        torch.save([Slow(), model.state_dict()], "last.pt")
    """
    answer = detaudit(tmp_path, "record", "-o", "recording", "--steps", "4", write(tmp_path, program))
    assert answer.status == 0 and (tmp_path / "attempts").read_text() == "5", answer
    with zipfile.ZipFile(tmp_path / "last.pt") as archive:
        assert "last/data/1" in archive.namelist()
