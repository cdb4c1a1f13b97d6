"""One tensor, call, thread, process or folder must not be taken for another."""

import _thread
import os
import queue
import runpy
import types

import planted
import pytest
import torch
from support import brief, line_with, write
from support import detaudit as command

import detaudit
from detaudit.record.compiled.traits import traits_of
from detaudit.record.device.streams import Streams
from detaudit.record.intervene import provoke
from detaudit.record.intervene.pins import Pins
from detaudit.record.log.event_log import EventLog
from detaudit.terms import Phase
from detaudit.trace.plan import Run
from detaudit.trace.sites import Kind

X = torch.linspace(-2, 2, 64)
WRAPPER = """
import random
def call(args):
    {}
    kernel("atomic_add(&out[index], value)")
def benchmark_compiled_module(times=10):
    from torch._dynamo.testing import rand_strided
"""


@pytest.mark.parametrize(("line", "repeats"), [("pass", True), ("aten.randint.low_out(0, 9, [1], out=seed)", False)])
def test_a_racy_compiled_graph_is_repeated_unless_it_really_draws(line, repeats):
    graph = types.SimpleNamespace(source_code=WRAPPER.format(line), mutated_input_idxs=[], cudagraph_info=None)
    assert traits_of(graph).worth_repeating == repeats


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_recordings_fill_unwritten_memory_each_in_its_own_way(dtype):
    tensors = [torch.empty(64, dtype=dtype) for _ in range(500)]
    for salt, tensor in enumerate(tensors, 1):
        provoke.fill(tensor, provoke.filler(tensor, 0, salt))
    assert len({tuple(tensor.tolist()) for tensor in tensors}) == 500


def test_a_folder_named_after_a_library_holds_the_users_code(tmp_path):
    (tmp_path / "numpy").mkdir()
    text = "def work():\n    torch.from_numpy(planted.noise(64)).tolist()\n    return torch.ones(1)\n"
    path = write(tmp_path / "numpy", text)
    report = detaudit.run(runpy.run_path(str(path))["work"], runs=2)
    (finding,) = report.findings
    assert [entry.line for entry in finding.traced.entries] == [line_with(path, "tolist")]


def test_a_folder_named_after_an_op_changes_no_cause(tmp_path):
    program = """
    factors = planted.noise(64)
    library = torch.library.Library("aten", "IMPL")
    with planted.warnings_off():
        library.impl("softshrink", lambda x, limit=0.5: torch.from_numpy(x.numpy() * factors), "CPU")
    torch.backends.cudnn.benchmark = True
    print(nn.functional.softshrink(torch.ones(64), 0).tolist())
    """
    (folder := tmp_path / "convolution").mkdir()
    answer = command(folder, "script", "--runs", "2", write(folder, program), preloaded=True)
    assert answer.brief("cause", "op") == [("kernel", "aten.softshrink")], answer


def adopts_after_a_harmless_difference():
    for _ in range(20):
        planted.jittered(X)
    return torch.frombuffer(bytearray(os.urandom(64)), dtype=torch.uint8) + 1


def test_new_memory_does_not_inherit_the_difference_of_a_dead_tensor():
    report = detaudit.run(adopts_after_a_harmless_difference, runs=2)
    assert brief(report, "line") == [(line_with(adopts_after_a_harmless_difference, "frombuffer"),)]


def test_new_memory_is_not_taken_for_a_dead_tensor_that_was_never_written():
    bits = (number % 2 for number in range(1000))

    def reads():
        for _ in range(20):
            torch.empty(4, dtype=torch.uint8)
        torch.frombuffer(bytearray([next(bits)] * 4), dtype=torch.uint8).numpy()
        return X + 1

    assert detaudit.run(reads, runs=2, depth="ops").verdict == "diverged"


def test_calls_share_a_pin_only_if_their_inputs_are_known_to_be_equal(tmp_path):
    log = EventLog(Run(folder=str(tmp_path), store=""))
    site, pins = (
        log.site(Kind.OP, "op", Phase.FORWARD, log.thread(), None),
        Pins(log, None, None, Streams(tracks=False)),
    )
    readable, unreadable = [(7, 1, 1, 0)], [(0, 1, 1, 0)]
    assert pins.key_for_inputs(site, 0, readable) == pins.key_for_inputs(site, 0, readable)
    assert pins.key_for_inputs(site, 0, unreadable) != pins.key_for_inputs(site, 0, unreadable)


def test_one_of_autograds_threads_cannot_silence_another(tmp_path):
    log, seen = EventLog(Run(folder=str(tmp_path), store="")), queue.Queue()
    log.in_backward.append(thread := log.thread())
    thread.phase = Phase.BACKWARD
    thread.lead_team()
    with thread.pause():
        _thread.start_new_thread(lambda: seen.put((log.thread().paused, log.thread().phase)), ())
        assert seen.get() == (0, Phase.BACKWARD)


@pytest.mark.gpu
def test_a_child_that_may_not_touch_its_parents_device_keeps_its_trace(tmp_path):
    program = """
    nn.Tanh()(torch.ones(4).cuda()).tolist()
    if not os.fork():
        print((torch.ones(4) * int(sys.argv[1])).tolist())
        os._exit(0)
    os.wait()
    """
    path = write(tmp_path, program)
    for name in "12":
        assert command(tmp_path, "record", "-o", name, path, name).status == 0
    assert command(tmp_path, "diff", "1", "1").status == 0
    assert command(tmp_path, "diff", "1", "2").brief("line") == [(line_with(path, "argv[1]"),)]
