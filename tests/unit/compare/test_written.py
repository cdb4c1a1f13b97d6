"""What two runs have printed and written, compared on built records."""

import time
from dataclasses import replace

import pytest

from detaudit.compare.account import Fate
from detaudit.compare.written.runs import compare_written
from detaudit.findings.written import allow_note, written_results
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.plan import AllowedOutput, Plan, Setup
from detaudit.trace.sites import Kind, Site
from detaudit.written.appends import EarlierEnds
from detaudit.written.files import FirstFiles
from detaudit.written.labels import Labels
from detaudit.written.record import LeftFile, PrintedLine, Written
from detaudit.written.stored import load_pair, store

PRINT = Site(
    kind=Kind.PRINTED,
    op="standard output",
    phase=Phase.SETUP,
    stack=(Frame(file="/project/train.py", line=5, source="print(score)", user=True),),
)


def printed(*texts, thread=0, **fields):
    return Written(lines=[PrintedLine(10, thread, PRINT, 0, text) for text in texts], **fields)


def left(folder, name, text, **fields):
    content = folder / str(len(list(folder.iterdir())))
    content.write_text(text)
    return Written(files={f"/project/{name}": LeftFile(content=content)}, **fields)


def compared(first, second, *allowed, does_other_work=False):
    plan = Plan(setup=Setup(allowed_output=allowed))
    return compare_written(first, second, [], plan, does_other_work=does_other_work)


def versions(tally):
    return [(each.first, each.second) for each in tally.mismatches]


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("pid 23", "pid 40", True),
        ("events.99.host.23.0", "events.99.host.40.0", True),
        ("run_23.log", "run_40.log", True),
        ("/tmp/tmpab3_x9qz/a", "/tmp/tmpk2m4n6p8/a", True),
        ("<Net at 0x7f0012345678>", "<Net at 0x7f00abcdef01>", True),
        ("to allocate 9 bytes (free: 5, total: 8)", "to allocate 9 bytes (free: 6, total: 8)", True),
        ("to allocate 9 bytes (free: 5, total: 8)", "to allocate 7 bytes (free: 5, total: 8)", False),
        ("\x1b]8;id=771;file:///a.py\x1b\\loss 1", "\x1b]8;id=9;file:///a.py\x1b\\loss 1", True),
        ("\x1b]8;id=771;file:///a.py\x1b\\loss 1", "\x1b]8;id=9;file:///a.py\x1b\\loss 2", False),
        ("23 of 40", "23 of 40", True),
        ("correct 40", "correct 23", False),
        ("correct 23", "correct 24", False),
        ("accuracy 0.23", "accuracy 0.40", False),
        ("pid 23 scored 1", "pid 40 scored 2", False),
        ("hash 0x7f0012345678", "hash 0x7f00abcdef01", False),
    ],
)
def test_only_what_a_run_made_up_is_a_label(first, second, is_equal):
    labels = Labels(Written(labels={"23", "ab3_x9qz"}), Written(labels={"40", "k2m4n6p8"}))
    assert labels.are_equal(first, second) is is_equal


def test_a_time_of_day_is_a_label_only_if_it_fell_in_a_run():
    labels = Labels(Written(spans=[(1e9, 1e9 + 5)]), Written(spans=[(1e9 + 6, 1e9 + 10)]))
    during, later, before = (time.strftime("%H:%M:%S", time.gmtime(1e9 + moment)) for moment in (1, 8, -99))
    assert labels.are_equal(f"W {during}.51 slow", f"W {later}.27 slow")
    assert not labels.are_equal(f"best lap {during}", f"best lap {before}")
    assert labels.are_equal("saved at 1000000001.25", "saved at 1000000008.5")
    assert not labels.are_equal("seed 1000000001", "seed 1000000099")


def test_the_first_differing_line_is_shown_in_both_versions():
    tally = compared(printed("a", "score 1", "score 3"), printed("a", "score 2", "score 4"))
    assert versions(tally) == [("score 1", "score 2")]
    assert tally.counts[Fate.DIFFERS, Role.PRINTED] == 2 and tally.counts[Fate.EQUAL, Role.PRINTED] == 1


def test_a_long_line_is_shown_where_it_differs_in_more_than_a_label():
    first, second = (printed(f"pid {pid} {'.' * 300} score {pid + 1}", labels={str(pid)}) for pid in (23, 40))
    ((ours, theirs),) = versions(compared(first, second))
    assert ours.endswith("score 24") and theirs.endswith("score 41")


def test_order_counts_for_one_writer_but_not_among_several():
    assert compared(printed("a", "b"), printed("b", "a")).mismatches
    first, second, other = (
        Written(lines=printed(a, thread=1).lines + printed(b, thread=2).lines) for a, b in ("ab", "ba", "bc")
    )
    assert not compared(first, second).mismatches and compared(first, second).counts[Fate.REORDERED, Role.PRINTED]
    assert versions(compared(first, other)) == [("a", "c")]


def test_an_exit_status_is_a_result():
    assert versions(compared(Written(), Written(status=4))) == [("0", "4")]


def test_a_file_is_shown_at_its_first_differing_key(tmp_path):
    first, second = (left(tmp_path, "m.json", f'{{"epochs": 3,\n"duration": {value}}}') for value in (1.5, 2.5))
    (mismatch,) = compared(first, second).mismatches
    assert "1.5" in mismatch.first and "2.5" in mismatch.second and "epochs" not in mismatch.first


def test_a_file_that_one_run_lacks_differs(tmp_path):
    assert versions(compared(left(tmp_path, "best.txt", "1"), Written())) == [("(a file)", "(no such file)")]


def test_an_allowed_line_hides_no_other(tmp_path):
    entry = AllowedOutput(output=None, text="^host ")
    first, second, faulty = (left(tmp_path, "log", text) for text in ("host a\n1\n", "host b\n1\n", "host b\n2\n"))
    assert compared(first, second, entry).allowed_by == {entry} and not compared(first, second, entry).mismatches
    assert compared(first, faulty, entry).mismatches
    assert versions(compared(printed("host a", "1"), printed("host b", "2"), entry)) == [("1", "2")]


def test_an_allowed_file_hides_no_other(tmp_path):
    entry = AllowedOutput(output="*.log", text=None)
    assert not compared(left(tmp_path, "a.log", "1"), left(tmp_path, "a.log", "2"), entry).mismatches
    assert compared(left(tmp_path, "a.csv", "1"), left(tmp_path, "a.csv", "2"), entry).mismatches


def test_the_entry_that_a_report_offers_covers_the_line():
    first, second = printed("on host alpha, 3 jobs"), printed("on host beta, 7 jobs")
    (mismatch,) = compared(first, second).mismatches
    assert '"on.*host.*jobs"' in allow_note(mismatch)
    assert not compared(first, second, AllowedOutput(output=None, text="on.*host.*jobs")).mismatches


def test_a_run_that_does_other_work_may_use_other_words_but_no_other_numbers():
    cold = printed("building the cache", "loss 0.5")
    assert not compared(cold, printed("reading the cache", "loss 0.5"), does_other_work=True).mismatches
    warm = printed("reading the cache", "loss 0.6")
    assert versions(compared(cold, warm, does_other_work=True)) == [("loss 0.5", "loss 0.6")]


def test_a_run_that_does_other_work_is_no_proof_of_the_order_of_lines(tmp_path):
    cold = left(tmp_path, "tags.txt", "ant\nbee\n")
    same = compared(cold, left(tmp_path, "tags.txt", "ant\nbee\n"), does_other_work=True)
    reordered = compared(cold, left(tmp_path, "tags.txt", "bee\nant\n"), does_other_work=True)
    assert (same.is_equal, reordered.is_equal, reordered.mismatches) == (True, False, [])


def test_a_thread_may_animate_as_often_as_it_likes_but_its_last_line_counts(tmp_path):
    def animated(frames, last):
        drawn = [line._replace(is_drawn_over=True) for line in printed(*frames, thread=1).lines]
        return Written(lines=drawn + printed(last, thread=1).lines)

    assert not compared(animated("-/", "done 1"), animated("-/|", "done 1")).mismatches
    assert versions(compared(animated("-/", "done 1"), animated("-/|", "done 2"))) == [("done 1", "done 2")]
    first = recorded(tmp_path, "first", animated("-/", "done 1"))
    assert not compared(*load_pair(first, recorded(tmp_path, "same", animated("-/|", "done 1")))).mismatches
    assert compared(*load_pair(first, recorded(tmp_path, "other", animated("-/|", "done 2")))).mismatches


def test_a_report_shows_no_value_of_the_environment(monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2hunter2")
    (mismatch,) = compared(printed("key hunter2hunter2 1"), printed("key hunter2hunter2 2")).mismatches
    (result,) = written_results([mismatch], tolerated=False)
    assert (result.first, result.second) == ("key $API_KEY 1", "key $API_KEY 2")
    assert 'text: "key"' in allow_note(mismatch)


def test_a_kept_file_is_parted_from_one_that_stays_unless_its_round_is_gone(tmp_path):
    files, paths = FirstFiles(limit=0), [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text("first")
    files.run_begins(tmp_path / "store")
    kept, discarded = (files.keep(str(path), path.name, is_new=True) for path in paths)
    discarded.content.unlink()
    files.part_from(list(map(str, paths)))
    paths[0].write_text("second")
    assert kept.content.read_text() == "first"


def test_a_kept_file_is_not_copied_if_a_later_run_has_made_its_own(tmp_path):
    files, path = FirstFiles(limit=0), tmp_path / "a"
    path.write_text("first")
    files.run_begins(tmp_path / "store")
    kept = files.keep(str(path), "0", is_new=True).content
    inode = kept.stat().st_ino
    path.unlink()
    path.write_text("second")
    files.part_from([str(path)])
    assert (kept.stat().st_ino, kept.read_text()) == (inode, "first")


def recorded(folder, name, written, ends=None):
    store(written, ends or EarlierEnds([]), folder / name)
    return [folder / name]


def test_a_recording_holds_no_text_and_still_tells_a_difference(tmp_path):
    first = recorded(tmp_path, "a", printed("patient Ada", "pid 23", labels={"23"}))
    same = recorded(tmp_path, "b", printed("patient Ada", "pid 40", labels={"40"}))
    other = recorded(tmp_path, "c", printed("patient Bob", "pid 40", labels={"40"}))
    assert "patient" not in first[0].read_text()
    assert not compared(*load_pair(first, same)).mismatches
    assert compared(*load_pair(first, other)).mismatches


@pytest.mark.parametrize(("added", "differs"), [("loss 1\n", False), ("loss 2\n", True)])
def test_recordings_compare_what_each_added_to_a_log(tmp_path, added, differs):
    log = tmp_path / "log.txt"
    written = Written(files={str(log): LeftFile(content=log)})
    log.write_text("loss 1\n")
    first = recorded(tmp_path, "a", written)
    ends = EarlierEnds([str(log)])
    log.write_text("loss 1\n" + added)
    second = recorded(tmp_path, "b", replace(written), ends)
    assert bool(compared(*load_pair(first, second)).mismatches) is differs
