"""Builds traces without running anything, so that the comparison can be tested in milliseconds.

A program is a function that takes a `BuiltRun` and calls the methods of its processes. It is called once for each of
two runs, and plants a difference by passing `run.number` as a `noise` or a `value`.
"""

from contextlib import contextmanager
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from detaudit.compare.traces import compare
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.collective_calls import CallIdentity
from detaudit.trace.events import Header, generator_value, plain_value, unread_value
from detaudit.trace.notes import End, FormLabel
from detaudit.trace.plan import Depth, Plan, Setup, WorkloadKind
from detaudit.trace.sites import Kind, Seeding, Site
from detaudit.trace.writer import TraceWriter

FORM = 1


def fingerprint_of(*parts):
    return xxh3_64_intdigest(repr(parts).encode())


@dataclass
class Memory:
    """Stands for a tensor: its storage, and the fingerprint of what it holds now."""

    storage: int
    fingerprint: int

    def value(self):
        return self.fingerprint, self.storage, FORM, 0


class BuiltProcess:
    """Writes the trace of one process. Each event's line of source is its op, unless `line` gives another."""

    def __init__(self, folder, name, rank):
        self._writer = TraceWriter(folder, lambda: Header(process=name, rank=rank))
        self._writer.note(FormLabel(form=FORM, label="f32[2]"))
        self._sites = {}
        self._storages = 0
        self._calls = 0
        self._pooled = False
        self._shallow = None
        self.rank = rank
        self.step = 0

    def emit(self, kind, op, inputs=(), outputs=(), constants=0, line=None, **fields):
        source = line or str(op)
        frame = Frame(file="/project/train.py", line=fingerprint_of(source) % 1000, source=source)
        fields |= {"pooled": self._pooled, "shallow": self._shallow}
        site = Site(kind=kind, op=op, phase=Phase.FORWARD, stack=(frame,), **fields)
        if site not in self._sites:
            self._sites[site] = len(self._sites)
            self._writer.add_site(site)
        self._writer.events.append((self._sites[site], self.step, constants, list(inputs), list(outputs)))

    def unseen(self, value):
        """Return a tensor that no event has made, like one from another process."""
        self._storages += 1
        return Memory(self._storages, fingerprint_of(value))

    def from_python(self, value=0):
        tensor = self.unseen(value)
        self.emit(Kind.ENTRY, "tensor", outputs=[tensor.value()])
        return tensor

    def op(self, name, *tensors, noise=0, constant=0, into=None, ignores_inputs=False, **fields):
        """Run an op. `noise` changes its output unseen, as a race does, and `constant` is an argument of Python's."""
        inputs = [tensor.value() for tensor in tensors]
        read = [] if ignores_inputs else [tensor.fingerprint for tensor in tensors]
        output = into or self.unseen(None)
        output.fingerprint = fingerprint_of(name, read, constant, noise)
        self.emit(Kind.OP, name, inputs, [output.value()], constant, **fields)
        return output

    def draw(self, name, state, seeded=None):
        """Draw from a generator that is in `state`. `seeded` says how it got there, if this is its first draw."""
        output = self.unseen((name, state))
        seeding = Seeding(family="torch", how=seeded) if seeded else None
        outputs = [output.value(), generator_value(state + 1, 1)]
        self.emit(Kind.OP, name, [generator_value(state, 1)], outputs, random=True, seeding=seeding)
        return output

    def all_reduce(self, tensor, ranks, delivered):
        """Call a collective, which writes the value `delivered` into the tensor."""
        self._calls += 1
        identity = CallIdentity(self._calls, ranks, self.rank)
        self.emit(Kind.COLLECTIVE, "all_reduce", [tensor.value()], [unread_value(tensor.storage), identity.value()])
        tensor.fingerprint = fingerprint_of(delivered)
        self.emit(Kind.DELIVERY, "all_reduce", outputs=[tensor.value()], constants=identity.number)

    def result(self, tensor, role=Role.PARAMETER):
        self.emit(Kind.RESULT, role, [tensor.value()], names=("",), tensor_count=1)

    def save(self, tensor, number, line=None):
        """Save a checkpoint that has one tensor and one number."""
        values = [tensor.value(), plain_value(fingerprint_of(number))]
        self.emit(Kind.RESULT, Role.SAVED, values, constants=1, line=line, names=("tensor", "number"), tensor_count=1)

    @contextmanager
    def in_pool(self):
        self._pooled = True
        yield
        self._pooled = False

    @contextmanager
    def without_ops(self):
        self._shallow = Depth.STEPS
        yield
        self._shallow = None

    def close(self):
        self._writer.note(End(steps=self.step + 1))
        self._writer.close()


class BuiltRun:
    def __init__(self, folder, number):
        folder.mkdir()
        self.folder = folder
        self.number = number
        self.processes = []
        self.main = self.process("main")

    def process(self, name, rank=None):
        self.processes.append(BuiltProcess(self.folder, name, rank))
        return self.processes[-1]


def build_runs(folder, program):
    """Write the traces of two runs of a program, and return their folders."""
    runs = [BuiltRun(folder / f"run{number}", number) for number in (0, 1)]
    for run in runs:
        program(run)
        for process in run.processes:
            process.close()
    return [run.folder for run in runs]


def compare_built(folder, program):
    """Return the comparison of two runs of a script whose ops were recorded."""
    plan = Plan(setup=Setup(workload=WorkloadKind.SCRIPT), depth=Depth.OPS)
    return compare(*build_runs(folder, program), plan)
