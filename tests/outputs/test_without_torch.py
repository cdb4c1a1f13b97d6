"""What a program prints and writes decides the verdict. These programs import no torch, so each launch is short."""

import json
import re
import subprocess
import sys
import textwrap

import pytest
from preload import lasting_file
from support import detaudit, environment, line_with

LABELS = """
    import datetime, logging, multiprocessing, os, random, resource, secrets, subprocess, sys, tempfile, threading
    import asyncio, socket, time, uuid
    from pathlib import Path
    started = time.perf_counter()
    folder = Path("runs", f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S.%f}_{uuid.uuid4().hex}_{secrets.token_hex(4)}")
    folder.mkdir(parents=True)
    logging.basicConfig(level="INFO", format="%(asctime)s %(process)d %(message)s", filename=folder / "log")
    logging.info("in %s with %s", folder, tempfile.mkdtemp())
    print("memory", resource.getrusage(resource.RUSAGE_SELF).ru_minflt, file=sys.stderr)
    def report(who):
        print(who, os.getpid(), time.time_ns())
    for worker in (threading.Thread, multiprocessing.get_context("fork").Process):
        each = worker(target=report, args=[worker.__name__])
        each.start()
        each.join()
    subprocess.run(["sh", "-c", "echo shell $$; date +%s.%N"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname(), threading.get_ident())
    async def timed():
        begun = asyncio.get_running_loop().time()
        await asyncio.sleep(0.001)
        print(f"{asyncio.get_running_loop().time() - begun:.7f}")
    asyncio.run(timed())
    picker = random.Random(SEED)
    score = picker.random()
    (folder / f"scores.{os.getpid()}.0").write_text(f"{time.perf_counter() - started},{score}")
"""


def audited(folder, text, *flags):
    path = folder / "job.py"
    path.write_text(textwrap.dedent(text))
    return path, detaudit(folder, "script", *flags, path, preloaded="command")


def test_times_ids_and_made_up_names_are_labels(tmp_path):
    _, answer = audited(tmp_path, LABELS.replace("SEED", "0"))
    assert (answer.status, answer.report["runs"]) == (0, 3), answer
    assert not (tmp_path / "runs").exists()


@pytest.mark.long
@pytest.mark.parametrize("seed", ["", "time.time_ns()", "uuid.uuid4().int"])
def test_a_draw_among_the_labels_is_named_also_if_its_seed_is_replayed(tmp_path, seed):
    path, answer = audited(tmp_path, LABELS.replace("SEED", seed), "--runs", "2")
    assert answer.brief("cause", "line") == [("random-state", line_with(path, "picker.random"))], answer
    assert answer.report["explained"]


def test_a_loop_that_ends_by_the_clock_is_no_label_but_a_time_limit_that_is_never_met_is(tmp_path):
    program = """
    import itertools, time
    started = time.perf_counter()
    for turn in TURNS:
        elapsed = time.perf_counter() - started
        if elapsed > LIMIT:
            break
    print(turn, elapsed)
    """
    assert audited(tmp_path, program.replace("TURNS", "range(9)").replace("LIMIT", "999"))[1].status == 0
    _, answer = audited(tmp_path, program.replace("TURNS", "itertools.count()").replace("LIMIT", "0.05"), "--quick")
    assert answer.status == 1, answer


@pytest.mark.long
def test_ids_of_rows_are_labels_unless_they_decide_the_order(tmp_path):
    program = """
    import uuid
    rows = {uuid.uuid4().hex: value for value in range(20)}
    print([(name[:8], rows[name]) for name in ORDER(rows)])
    """
    assert audited(tmp_path, program.replace("ORDER", "list"), "--runs", "2")[1].status == 0
    path, answer = audited(tmp_path, program.replace("ORDER", "sorted"), "--runs", "2")
    assert answer.brief("line") == [(line_with(path, "uuid4"),)], answer


WAYS_OUT = {
    "standard error": "print(value, file=sys.stderr)",
    "a key called time": "json.dump({'time': value}, open('out.json', 'w'))",
    "a temporary folder": "open(tempfile.mkdtemp() + '/out', 'w').write(value)",
    "a shell": "subprocess.run(['sh', '-c', f'echo {value} > out.txt'])",
    "a folder with the process id": "out = f'run{os.getpid()}'\nos.mkdir(out)\nopen(f'{out}/a', 'w').write(value)",
    "a library's object": "log.handlers[0].setFormatter(logging.Formatter(value))\nlog.warning('done')",
}


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_value_is_followed_back_from_wherever_it_shows(tmp_path, way):
    start = """
    import json, logging, os, subprocess, sys, tempfile
    log = logging.getLogger()
    log.addHandler(logging.StreamHandler())
    noise = os.urandom(8)
    value = "%(message)s" * (WAY == "a library's object") + noise.hex()
    """
    program = textwrap.dedent(start).replace("WAY", repr(way)) + WAYS_OUT[way]
    path, answer = audited(tmp_path, program, "--runs", "2")
    assert answer.brief("line", "confirmed") == [(line_with(path, "urandom"), True)], answer
    (result,) = answer.report["results"]
    assert result["first"] != result["second"] and result["first"] in answer.out


@pytest.mark.parametrize(("result", "status"), [("0", 0), ("turn", 1)])
def test_the_name_of_the_worker_that_took_a_task_is_a_label(tmp_path, result, status):
    # Each run gives the task to another of the two workers.
    program = f"""
    import os, threading
    with open({str(lasting_file())!r}, "a") as launches:
        turn = launches.tell()
        launches.write("x")
    def work(number):
        if number == min(turn, 1):
            print(threading.current_thread().name, "scored", {result})
    for number in range(2):
        worker = threading.Thread(target=work, args=[number])
        worker.start()
        worker.join()
    """
    _, answer = audited(tmp_path, program, "--quick")
    assert answer.status == status, answer


@pytest.mark.long
@pytest.mark.parametrize("target", ["None", "open('log.txt', 'w')"])
def test_two_faults_are_both_proved_in_a_line_that_also_shows_a_time(tmp_path, target):
    program = f"""
    import os, random, time
    started = time.perf_counter()
    score = int.from_bytes(os.urandom(4), "big")
    score += random.random()
    print(score, "in", time.perf_counter() - started, file={target})
    """
    path, answer = audited(tmp_path, program, "--runs", "2")
    expected = [(line_with(path, fault), True) for fault in ("urandom(4)", "random.random()")]
    assert sorted(answer.brief("line", "confirmed")) == expected, answer


@pytest.mark.parametrize("call", ["os.system({!r})", "subprocess.run({!r}, shell=True)"])
@pytest.mark.parametrize(("step", "status"), [("seq 30 | shuf", 1), ("seq 30", 0)])
def test_the_order_of_a_shell_step_counts_also_in_a_program_with_workers(tmp_path, call, step, status):
    program = f"""
    import multiprocessing, os, subprocess
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(abs, range(4)))
    {call.format(step)}
    """
    _, answer = audited(tmp_path, program, "--quick")
    assert answer.status == status, answer


@pytest.mark.long
def test_an_argument_that_is_left_with_a_progress_bar_is_followed_back(tmp_path):
    program = """
    import os, tqdm
    def report(score):
        bar = tqdm.tqdm(range(2))
        for _ in bar:
            bar.set_postfix(score=score, refresh=False)
    salt = os.urandom(6)
    report(salt.hex())
    """
    path, answer = audited(tmp_path, program)
    assert answer.brief("line") == [(line_with(path, "urandom"),)], answer


@pytest.mark.long
def test_a_second_fault_is_found_in_a_dated_folder_too(tmp_path):
    program = """
    import datetime, os, subprocess
    out = f"runs/{datetime.datetime.now():%H-%M-%S-%f}"
    os.makedirs(out)
    with open(f"{out}/salt.txt", "w") as file:
        file.write(os.urandom(8).hex())
    subprocess.run("seq 30 | shuf > ranked.txt", shell=True, cwd=out)
    """
    path, answer = audited(tmp_path, program)
    assert sorted(answer.brief("line")) == [(line_with(path, fault),) for fault in ("urandom", "shuf")], answer


@pytest.mark.long
def test_a_threads_loop_that_ends_by_the_clock_is_named(tmp_path):
    program = """
    import random, threading, time
    def refine():
        dice, score = random.Random(0), 0.0
        deadline = time.perf_counter() + 0.05
        while time.perf_counter() < deadline:
            score = score + dice.random()
        print(score)
    threading.Thread(target=refine).start()
    """
    path, answer = audited(tmp_path, program)
    assert answer.brief("line") == [(line_with(path, "while"),)], answer


@pytest.mark.long
def test_the_order_in_which_another_program_prints_counts(tmp_path):
    program = "import subprocess\nsubprocess.run('seq 30 | TOOL', shell=True)"
    assert audited(tmp_path, program.replace("TOOL", "tac"), "--runs", "2")[1].status == 0
    assert audited(tmp_path, program.replace("TOOL", "shuf"), "--runs", "2")[1].brief("line") == [(2,)]


@pytest.mark.parametrize("flags", [[], ["--no-restore-files"]])
def test_what_is_appended_to_a_new_log_counts(tmp_path, flags):
    program = """
    import logging, os
    logging.basicConfig(filename="train.log", format="%(asctime)s %(message)s")
    logging.warning(SCORE)
    """
    assert audited(tmp_path, program.replace("SCORE", "1"), *flags)[1].status == 0
    (tmp_path / "train.log").unlink(missing_ok=True)
    assert audited(tmp_path, program.replace("SCORE", "os.urandom(8)"), "--quick", *flags)[1].status == 1


def test_a_replay_that_fails_is_no_pass(tmp_path):
    marks = lasting_file()
    program = f"""
    import os, time
    made = time.perf_counter_ns()
    assert os.system(f"! grep -q {{made}} {marks} && echo {{made}} >> {marks}") == 0
    print(made)
    """
    _, answer = audited(tmp_path, program, "--runs", "2")
    assert answer.status == 3 and "with the first run's clock" in answer.out and "AssertionError" in answer.out


@pytest.mark.long
def test_a_set_that_is_only_listed_reaches_its_file_alone_and_can_be_allowed(tmp_path):
    program = """
    import json
    targets = list(set("abcdefghijklmnop"))
    print(len(targets))
    json.dump({"targets": targets}, open("config.json", "w"))
    """
    path, answer = audited(tmp_path, program, "--runs", "2")
    assert answer.brief("cause", "line") == [("hash-order", line_with(path, "list(set("))], answer
    notes = " ".join(answer.findings[0]["notes"])
    assert "it reaches `config.json` alone" in notes and 'output: "config.json"' in notes
    (tmp_path / "spec.yaml").write_text('script: [job.py]\nallow: [{output: "config.json", reason: "a listing"}]')
    allowed = detaudit(tmp_path, "script", "--config", "spec.yaml", preloaded="command")
    assert (allowed.status, allowed.report["verdict"]) == (0, "tolerated"), allowed


@pytest.mark.long
def test_a_drawn_run_name_is_offered_an_entry_that_spares_a_fault_beside_it(tmp_path):
    program = 'import os, random\nname = random.getrandbits(60)\nprint("this run is called", name)\nprint("done")\n'
    _, answer = audited(tmp_path, program, "--runs", "2")
    (entry,) = re.findall(r"`(allow: .*)`", " ".join(answer.findings[0]["notes"]))
    (tmp_path / "spec.yaml").write_text(f"script: [job.py]\nruns: 2\n{entry}")
    assert detaudit(tmp_path, "script", "--config", "spec.yaml", preloaded="command").status == 0
    flags = "--baseline", "known.json", "--update-baseline"
    updated = detaudit(tmp_path, "script", "--config", "spec.yaml", *flags, preloaded="command")
    assert updated.report["verdict"] == "tolerated", updated
    (tmp_path / "job.py").write_text(program + 'print("score", random.random())')
    assert detaudit(tmp_path, "script", "--config", "spec.yaml", preloaded="command").status == 1


@pytest.mark.long
@pytest.mark.parametrize("shell", ["cat score", "cat score; head -c 9 /dev/urandom | base64"])
def test_a_shell_step_that_prints_a_differing_file_is_named_only_for_a_fault_of_its_own(tmp_path, shell):
    program = f"""
    import os, pathlib, time
    score = os.urandom(8).hex()
    row = score + " " + str(time.perf_counter())
    pathlib.Path("score").write_text(row)
    os.system("{shell}")
    """
    path, answer = audited(tmp_path, program, "--runs", "2")
    guilty = ["os.urandom"] + ["os.system"] * ("head" in shell)
    assert sorted(answer.brief("line")) == [(line_with(path, text),) for text in guilty], answer


@pytest.mark.long
def test_a_harmless_difference_is_not_blamed_for_a_shell_step_that_it_never_reaches(tmp_path):
    program = """
    import os, queue
    box, taken = queue.Queue(), []
    box.queue.extend(os.urandom(8))
    for _ in range(8):
        taken.append(box.get())
    os.system("head -c 9 /dev/urandom > noise")
    """
    path, answer = audited(tmp_path, program, "--runs", "2")
    assert answer.brief("line") == [(line_with(path, "os.system"),)], answer


@pytest.mark.long
def test_a_printed_value_takes_the_status_of_its_origin(tmp_path):
    program = "import os, random\nprint(random.random())\n"
    assert audited(tmp_path, program, "--runs", "2", "--allow", "random-state")[1].status == 0
    path, answer = audited(tmp_path, program + "print(os.urandom(8))", "--runs", "2", "--allow", "random-state")
    assert answer.status == 1 and (line_with(path, "urandom"), False) in answer.brief("line", "allowed"), answer


def test_every_run_reads_the_same_input_and_what_none_reads_is_left(tmp_path):
    (tmp_path / "job.py").write_text("import os\nassert os.read(0, 6) == b'first\\n'\nprint('read')")
    command = f"{sys.executable} -m detaudit script job.py >&2 && cat"
    done = subprocess.run(
        command, shell=True, input=b"first\nsecond\n", capture_output=True, cwd=tmp_path, env=environment(tmp_path)
    )
    assert (done.returncode, done.stdout) == (0, b"second\n"), done.stderr


def test_a_replayed_run_leaves_no_files_even_if_the_others_may(tmp_path):
    _, answer = audited(tmp_path, LABELS.replace("SEED", "0"), "--no-restore-files", "--runs", "2")
    assert answer.status == 0, answer
    assert [len(list(folder.iterdir())) for folder in (tmp_path / "runs").iterdir()] == [2, 2]


def test_recordings_count_what_no_clock_can_have_reached(tmp_path):
    program = """
    import os, sys, time
    print(os.environ["EARLY"])
    print(os.environ["LATE"], time.time(), time.strftime("%H:%M:%S"), os.getpid())
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))

    def diff_with(name, *flags, early="1", late="1"):
        detaudit(tmp_path, "record", "-o", name, *flags, "job.py", preloaded="command", EARLY=early, LATE=late)
        return detaudit(tmp_path, "diff", "a", name, preloaded="command")

    diff_with("a")
    assert diff_with("early", early="2").status == 1
    unsettled = diff_with("late", late="2")
    assert unsettled.status == 0 and "--clock-from" in json.dumps(unsettled.report["remarks"])
    assert "1 printed line" in unsettled.report["coverage"]["not_compared"][0]
    assert diff_with("settled", "--clock-from", "a", late="2").status == 1
    same = diff_with("same", "--clock-from", "a")
    assert (same.status, same.report["coverage"]["not_compared"]) == (0, [])
