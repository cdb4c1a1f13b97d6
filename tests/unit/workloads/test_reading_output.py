"""What a run has printed is put together from its pieces, and searched for labels and listed sets."""

import pytest

from detaudit.trace.printout import Tag, encoded, encoded_text, printout_of
from detaudit.trace.walks import SetWalk, read_walks, walks_file
from detaudit.workloads import hash_seeds
from detaudit.written.labels import MARK, Labels
from detaudit.written.lines import UNRECORDED, read_output
from detaudit.written.record import PrintedLine, Written


def lines_of(tmp_path, *pieces):
    """Each piece has a step of its own."""
    log = tmp_path / "output.log"
    log.write_bytes(b"")
    texts = [encoded_text(0, 1, step, 0, piece) for step, piece in enumerate(pieces)]
    site = encoded(Tag.SITE, 1, "standard output", "setup", False, [])
    printout_of(log).write_bytes(b"".join([site, *texts, b'["text", 1, cut sho']))
    written = Written()
    read_output(log, written)
    return [(line.step, line.text, line.is_drawn_over) for line in written.lines]


def test_a_text_is_encoded_like_any_record():
    text = 'a "\\ \n\u00e9\udc80'
    assert encoded_text(1, 2, 3, 4, text) == encoded(Tag.TEXT, 1, 2, 3, 4, text)


def test_a_line_has_the_step_of_its_first_piece(tmp_path):
    lines = lines_of(tmp_path, "", "a", " ", "b", "\n", "\n", "c\r\nd\re", "f\n\ng", "\udc80")
    assert lines == [(1, "a b", False), (6, "c", False), (6, "d", True), (6, "ef", False), (7, "g\udc80", False)]


@pytest.mark.parametrize("others", [0, 100])
def test_temporary_names_are_found_among_few_or_many(others):
    labels = Labels(Written(labels={"ab_cd3fg", *(f"name{number:04}" for number in range(others))}))
    assert labels.out_of("/tmp/tmpab_cd3fg/x ab_cd3fh") == f"/tmp/tmp{MARK}/x ab_cd3fh"


@pytest.mark.parametrize(
    ("text", "is_listed"),
    [("['q_proj', 'v.k']", True), ("v.k q_proj", False), ("xq_proj v.k", False), ("q_proj v.ks", False)],
)
def test_a_set_is_visible_if_its_members_are_printed_in_a_row(tmp_path, text, is_listed):
    walks_file(tmp_path, 0).write_bytes(SetWalk("", "main", False, 8, ["q_proj", "v.k"]).encoded())
    hash_seeds.mark_listed_sets_visible(str(tmp_path), Written(lines=[PrintedLine(0, 0, UNRECORDED, 0, text)]))
    assert [walk.may_show for walk in read_walks(tmp_path, 0)] == [is_listed]
