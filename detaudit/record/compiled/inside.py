"""Records a compiled graph from inside, by tracing its generated Python line by line with `sys.settrace`.

A line that launches a generated kernel gets an event for each of the user's ops that the kernel's outputs come from. An
op that the graph calls through the dispatcher is recorded as any other. Both are attributed to the user's own line and
module, which the annotations in the generated code give.
"""

import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals, tensor_parts
from detaudit.record.compiled.annotations import UserOp
from detaudit.record.compiled.callers import Caller
from detaudit.record.compiled.generated_code import GeneratedCode, Launch, OutputGroup
from detaudit.record.compiled.provenance import source_of
from detaudit.record.device.streams import Streams
from detaudit.record.intervene.provoke import CALLS_TO_PROVOKE
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import Context, Scope, ThreadState
from detaudit.record.signatures import tensors_in
from detaudit.record.values.fingerprints import Fingerprints, digest
from detaudit.record.watch.boundaries import Boundaries
from detaudit.record.watch.names import Names
from detaudit.record.watch.ops import Ops
from detaudit.terms import GRAPH, Frame
from detaudit.trace.events import IS_PARTIAL, unread_value
from detaudit.trace.sites import Boundary, Kind, Site

# This is the op of an event whose outputs cannot be attributed to a single op of the user's.
FUSED = "torch.compile kernel"


@dataclass(frozen=True)
class GraphCall:
    """One call of a graph."""

    # This is the site of the graph as a whole.
    site: LoggedSite
    # This is part of the file name of the graph's generated code.
    file: str
    code: GeneratedCode
    caller: Caller | None
    thread: ThreadState


class _ScopedInterpreter(torch.fx.Interpreter):
    """Runs each node of an FX graph in a scope of its own, which attributes the node's op to the user's line."""

    def __init__(
        self, module: torch.fx.GraphModule, thread: ThreadState, context_of: Callable[[UserOp | None], Context]
    ) -> None:
        super().__init__(module)
        # An error must reach the program as the op raised it.
        self.extra_traceback = False
        self._thread = thread
        self._outer_scope = thread.scope
        self._context_of = context_of

    def run_node(self, node: torch.fx.Node) -> Any:
        self._thread.scope = Scope(self._outer_scope, self._context_of(source_of(node)), sys._getframe())
        try:
            return super().run_node(node)
        finally:
            self._thread.scope = self._outer_scope


class Inside:
    def __init__(
        self,
        log: EventLog,
        fingerprints: Fingerprints,
        boundaries: Boundaries,
        names: Names,
        streams: Streams,
        ops: Ops,
    ) -> None:
        self._log = log
        self._fingerprints = fingerprints
        self._boundaries = boundaries
        self._names = names
        self._streams = streams
        self._ops = ops
        self._contexts: dict[tuple[object, ...], Context] = {}
        # The key is the launch's site and the hash of its kernel's code.
        self._launch_counts: Counter[tuple[LoggedSite, int]] = Counter()

    def run(self, call: GraphCall, graph: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        """Run a graph of Inductor's, with each line of its generated code recorded."""
        thread = call.thread
        previous_tracer = sys.gettrace()
        scope = Scope(thread.scope, self._context(call, None), sys._getframe())
        # The inputs are recorded first, so that a difference which they already have is not blamed on the graph.
        with thread.pause():
            self._boundaries.enter(thread, scope, call.site.phase, tensors_in(inputs), watch=False)
        thread.scope = scope
        sys.settrace(partial(self._on_call, call))
        try:
            return graph(inputs)
        finally:
            sys.settrace(previous_tracer)
            self._boundaries.leave(thread, scope)

    def run_nodes(self, call: GraphCall, module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """Run an FX graph, with each op recorded at the line that it came from."""
        interpreter = _ScopedInterpreter(module, call.thread, partial(self._context, call))
        try:
            return interpreter.boxed_run(inputs)
        finally:
            # A frame or a traceback may keep the interpreter alive, and that must not keep the outputs alive.
            interpreter.env.clear()

    def _on_call(self, call: GraphCall, frame: FrameType, event: str, value: object) -> Any:
        """Act as the global trace function: follow the frames of the generated code, and no others."""
        if call.file not in frame.f_code.co_filename:
            return None
        current_line = ExitStack()

        def on_event(frame: FrameType, event: str, value: Any) -> Any:
            # Any event means that the previous line has ended.
            if event == "exception":
                current_line.__exit__(*value)
            else:
                current_line.__exit__(None, None, None)
            if event == "line":
                current_line.enter_context(self._recording_line(call, frame))
            return on_event

        return on_event

    @contextmanager
    def _recording_line(self, call: GraphCall, frame: FrameType) -> Iterator[None]:
        """Set up the recording for as long as one line of the generated code runs."""
        code = call.code
        thread = call.thread
        line = frame.f_lineno
        outer_scope = thread.scope
        thread.scope = Scope(outer_scope, self._context(call, code.sources.get(line)), frame)
        try:
            if launch := code.launches.get(line):
                with thread.pause(), internals.modes_off(), self._recording_launch(call, launch, frame):
                    yield
            elif line in code.item_lines:
                with thread.pause():
                    yield
            else:
                if buffer := code.aliased_buffers.get(line):
                    self._record_as_allocated(call, frame.f_locals[buffer])
                yield
        finally:
            thread.scope = outer_scope

    def _record_as_allocated(self, call: GraphCall, buffer: torch.Tensor) -> None:
        """Record a buffer that is about to be written in pieces, so that its memory's old content is no input."""
        self._streams.claim(buffer)
        site = self._site(call, Kind.EMPTY, GRAPH, None)
        self._log.emit(site, 0, [], [unread_value(internals.storage_id(buffer))])

    @contextmanager
    def _recording_launch(self, call: GraphCall, launch: Launch, frame: FrameType) -> Iterator[None]:
        """Fingerprint a kernel's inputs before its launch, then hold and record each group of its outputs."""
        variables = ChainMap(dict(frame.f_locals), frame.f_globals)
        sites = [self._site_of_group(call, launch, group) for group in launch.groups]
        inputs = []
        for group in launch.groups:
            inputs.append(self._fingerprints.of_all(tensors_in(variables[name] for name in group.reads)))
        # The kernel's code is in the key of a pin, since two kernels may have the same op and inputs.
        kernel_constants = digest(launch.code_hash, [variables[name] for name in launch.sizes])
        launch_again = None
        if self._ops.provokes and self._streams.may_wait():
            launch_again = self._prepare_repeats(sites[0], launch, variables)
        yield
        for group, site, input_values in zip(launch.groups, sites, inputs, strict=True):
            made = [variables[name] for name in group.writes]
            constants = digest(kernel_constants, group.writes)
            if launch_again and group.scatters:
                self._ops.repeater.prefer_other(partial(launch_again, group), made)
            self._ops.hold(site, call.thread, constants, input_values, None, made)
            self._log.emit(site, constants, input_values, self._output_values(call, group, made))

    def _output_values(self, call: GraphCall, group: OutputGroup, made: list[torch.Tensor]) -> list[Any]:
        """Fingerprint a group's outputs, and flag those that cover only a part of their storage."""
        values = self._fingerprints.of_all(made)
        for index, name in enumerate(group.writes):
            is_alias = name in call.code.aliases
            if is_alias or (name in group.reads and tensor_parts.is_part(made[index])):
                values[index] += IS_PARTIAL
        return values

    def _prepare_repeats(
        self, site: LoggedSite, launch: Launch, variables: Mapping[str, Any]
    ) -> Callable[[OutputGroup], list[torch.Tensor]] | None:
        """Return a function that runs the kernel again on copies of what it writes.

        Only the first calls of a kernel that scatters get one. For any other call, return None.
        """
        self._launch_counts[site, launch.code_hash] += 1
        if self._launch_counts[site, launch.code_hash] > CALLS_TO_PROVOKE:
            return None
        if not any(group.scatters for group in launch.groups):
            return None
        written: list[str] = []
        for group in launch.groups:
            written += group.writes
        before_launch = internals.strided_copies([variables[name] for name in written])

        def launch_again(group: OutputGroup) -> list[torch.Tensor]:
            copies = dict(zip(written, internals.strided_copies(before_launch), strict=True))
            eval(launch.call, {**variables, **copies})
            return [copies[name] for name in group.writes]

        return launch_again

    def _site_of_group(self, call: GraphCall, launch: Launch, group: OutputGroup) -> LoggedSite:
        if group.source is None:
            return self._site(call, Kind.COMPILED, FUSED, None, launch.kernel)
        return self._site(call, Kind.OP, group.source.op, group.source, launch.kernel)

    def _site(self, call: GraphCall, kind: Kind, op: str, source: UserOp | None, *kernel: str) -> LoggedSite:
        context = self._context(call, source)
        return self._log.vary(
            call.site,
            kind=kind,
            op=op,
            names=kernel,
            module=context.module,
            module_type=context.module_type,
            model=context.model,
            stack=context.stack,
            boundary=context.boundary,
        )

    def _context(self, call: GraphCall, source: UserOp | None) -> Context:
        """Return the module and stack to record code from `source` under. With None, they are those of the graph."""
        site = call.site
        module = self._named_module(call, source)
        if module is None:
            name = site.module
            module_type = site.module_type
            model = site.model
        else:
            name = self._names.of(module)
            module_type = type(module).__name__
            model = self._names.model_of(module)
        key = site, source, name, module_type, model
        if key not in self._contexts:
            graph = Boundary(name=GRAPH, module=site.module, module_type=site.module_type, stack=site.stack, users=True)
            self._contexts[key] = Context(
                module=name,
                module_type=module_type,
                model=model,
                calls=site.calls,
                stack=self._stack(site, source),
                boundary=graph,
            )
        return self._contexts[key]

    def _named_module(self, call: GraphCall, source: UserOp | None) -> torch.nn.Module | None:
        """Return the module that `source` is in, if it can be found and has a name."""
        if call.caller is None or source is None or source.module is None:
            return None
        module = call.caller.module(*source.module)
        if module is None:
            return None
        if self._names.of(module) is None and self._log.plan.finds_models:
            # A model that only compiled code ever calls has not been named yet.
            with call.thread.pause():
                self._names.discover(module, sys._getframe(), self._log.frames)
        return None if self._names.of(module) is None else module

    def _stack(self, site: Site, source: UserOp | None) -> tuple[Frame, ...]:
        """Return the real stack up to the compiled function, followed by the stack that Dynamo traced from there."""
        if source is None:
            return site.stack
        traced = self._log.frames.traced(source.frames)
        depths = [depth for depth, frame in enumerate(site.stack) if frame == site.frame]
        depth = max(depths, default=0)
        if traced and site.frame and _is_same_function(site.frame, traced[0]):
            # The traced stack begins with this very function, and has the right line in it.
            return site.stack[:depth] + traced
        return site.stack[: depth + 1] + traced


def _is_same_function(running: Frame, traced: Frame) -> bool:
    # Dynamo adds to the name of a function that it resumes after a graph break.
    return running.file == traced.file and traced.function in running.function
