"""Every kind of note comes back from a trace as it went in."""

import dataclasses
import json
import math

import pytest

from detaudit.errors import UsageError
from detaudit.terms import Differs, Frame, Phase, Size, SizeKind
from detaudit.trace import notes
from detaudit.trace.events import Header
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Line, SeedPlace, Site
from detaudit.trace.statements import Expression, StatementKey
from detaudit.trace.writer import TraceWriter

FRAME = Frame(file="/caf\udce9/net.py", line=3, function="forward", source="x = f(x)")  # a name that is not UTF-8
SITES = [Site(kind=Kind.OP, op=op, phase=Phase.BACKWARD, stack=(FRAME,), number=n) for n, op in enumerate("ab")]
SIZE = Size(tensor="f32[2]", kind=SizeKind.GROSS, elements=2, differing=1, max_abs=math.inf, grid=((0.0, 1.0),))
FIELDS = {
    "key": "d80ec2a3",
    "file": "train.py",
    "line": 5,
    "at_once": True,
    "site": SITES[1], "frame": FRAME, "size": SIZE, "place": SITES[1].place, "text": FRAME.file, "path": FRAME.file,
    "step": 4, "slot": 1, "fingerprint": 2**64 - 1, "family": "numpy", "row": "cpu-put", "op": "aten.put",
    "reason": "why", "arguments": ("f32[2]",), "environment": {"device": "cpu"},
    "earlier": SITES[0], "wait": "side.synchronize()", "trial": notes.Trial.RACED,
    "position": 9, "followed": 1, "spellings": ("0.5", "0x1.0p-1"),
    "turn": 2, "choice": "BLOCK: 16", "compiling": True,
    "run": 1, "statement": StatementKey(FRAME.file, 3), "expression": Expression(FRAME.file, (3, 4, 3, 8), "f(x)"),
    "differs": Differs.ORDER, "items": notes.Items.KEYS, "name": "head.bias", "role": "buffer",
    "defaults": (FRAME,),
    **dict.fromkeys(("held", "in_state_dict"), True),
    **dict.fromkeys(("writes", "within", "sure", "varied", "steady", "certain", "raises"), True),
}  # fmt: skip


def written(folder, *sent):
    writer = TraceWriter(folder, lambda: Header(process="main", rank=2))
    for site in SITES:
        writer.add_site(site)
    for note in sent:
        writer.note(note)
    writer.close()
    return folder / "main.jsonl"


def read(path):
    trace = Trace(path)
    assert list(trace.events()) == []
    return trace


def signed(note):
    return dataclasses.replace(note, process="main", rank=2)


@pytest.mark.parametrize("tag", sorted(notes.BY_TAG.keys() - {"form", "end"}))
def test_a_note_comes_back_whole(tmp_path, tag):
    kind = notes.BY_TAG[tag]
    note = kind(**{each.name: FIELDS[each.name] for each in dataclasses.fields(kind) if each.name in FIELDS})
    assert read(written(tmp_path, note)).notes.of(kind) == [signed(note)]


def test_the_end_the_forms_and_the_place_of_a_seeding_come_back(tmp_path):
    end = notes.End(steps=3, nan=(("loss", ""),), gradients={"w": False})
    seeded = notes.SeededOften(place=SeedPlace("random.seed", Line("net.py", 2)))
    trace = read(written(tmp_path, notes.FormLabel(form=7, label="f32[2]"), seeded, end))
    assert (trace.end, trace.forms) == (signed(end), {7: "f32[2]"})
    assert [type(note.place) for note in trace.notes.of(notes.SeededOften)] == [SeedPlace]


@pytest.mark.parametrize(("tag", "opens"), [("of-a-later-release", True), ("provoked", False)])
def test_an_unknown_note_is_skipped_and_a_damaged_one_refused(tmp_path, tag, opens):
    path = written(tmp_path, notes.Remark(text="kept"))
    with path.open("a") as file:
        print(json.dumps({"frames": [], "sites": [], "events": [], "notes": [{"note": tag, "varied": []}]}), file=file)
    if opens:
        assert [note.text for note in read(path).notes.of(notes.Remark)] == ["kept"]
    else:
        with pytest.raises(UsageError, match=r"main\.jsonl:3: the trace is damaged"):
            read(path)


def test_what_was_not_recorded_is_left_out(tmp_path):
    (end,) = json.loads(written(tmp_path, notes.End(steps=3)).read_text().splitlines()[1])["notes"]
    assert end["steps"] == 3 and not {"environment", "module_calls"} & end.keys()
