"""Records a compiled graph from inside, by tracing its generated Python line by line with `sys.settrace`.

A line that launches a generated kernel gets an event for each of the user's ops that the kernel's outputs come from. An
op that the graph calls through the dispatcher is recorded as any other. Both are attributed to the user's own line and
module, which the marks in the generated code give.
"""

import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.compiled.callers import Caller
from detaudit.record.compiled.listing import Launch, Listing, Share
from detaudit.record.compiled.marks import UserOp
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
    listing: Listing
    caller: Caller | None
    thread: ThreadState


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
        self._log, self._fingerprints, self._boundaries = log, fingerprints, boundaries
        self._names, self._streams, self._ops = names, streams, ops
        self._contexts: dict[tuple[object, ...], Context] = {}
        self._launches: Counter[tuple[LoggedSite, int]] = Counter()

    def run(self, call: GraphCall, graph: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        thread, phase, tracer = call.thread, call.site.phase, sys.gettrace()
        scope = Scope(thread.scope, self._context(call, None), sys._getframe())
        # The inputs are recorded first, so that a difference which they already have is not blamed on the graph.
        with thread.pause():
            self._boundaries.enter(thread, scope, phase, tensors_in(inputs), watch=False)
        thread.scope = scope
        sys.settrace(partial(self._on_call, call))
        try:
            return graph(inputs)
        finally:
            sys.settrace(tracer)
            self._boundaries.leave(thread, scope)

    def run_nodes(self, call: GraphCall, module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """Run an FX graph, with each op recorded at the line that it came from."""
        thread, outer = call.thread, call.thread.scope
        interpreter = torch.fx.Interpreter(module)
        # An error must reach the program as the op raised it.
        interpreter.extra_traceback = False
        run_node = interpreter.run_node

        def in_scope(node: torch.fx.Node) -> Any:
            thread.scope = Scope(outer, self._context(call, source_of(node)), sys._getframe())
            try:
                return run_node(node)
            finally:
                thread.scope = outer

        interpreter.run_node = in_scope  # type: ignore[method-assign, assignment]
        try:
            return interpreter.boxed_run(inputs)
        finally:
            # The interpreter is in a reference cycle, which would keep the outputs alive.
            interpreter.env.clear()

    def _on_call(self, call: GraphCall, frame: FrameType, event: str, value: object) -> Any:
        """Act as the global trace function: follow the frames of the generated code, and no others."""
        if call.file not in frame.f_code.co_filename:
            return None
        line = ExitStack()

        def on_event(frame: FrameType, event: str, value: Any) -> Any:
            # Any event means that the previous line has ended.
            line.__exit__(*value if event == "exception" else (None, None, None))
            if event == "line":
                line.enter_context(self._line(call, frame))
            return on_event

        return on_event

    @contextmanager
    def _line(self, call: GraphCall, frame: FrameType) -> Iterator[None]:
        """Set up the recording for as long as one line of the generated code runs."""
        listing, thread, number, outer = call.listing, call.thread, frame.f_lineno, call.thread.scope
        thread.scope = Scope(outer, self._context(call, listing.sources.get(number)), frame)
        try:
            if launch := listing.launches.get(number):
                with thread.pause(), internals.modes_off(), self._kernel(call, launch, frame):
                    yield
            elif number in listing.reads:
                with thread.pause():
                    yield
            else:
                # This buffer is about to be written in pieces. Recording it as newly allocated keeps what last had its
                # memory from counting as an input.
                if whole := listing.wholes.get(number):
                    self._allocated(call, frame.f_locals[whole])
                yield
        finally:
            thread.scope = outer

    def _allocated(self, call: GraphCall, buffer: torch.Tensor) -> None:
        self._streams.claim(buffer)
        self._log.emit(self._site(call, Kind.EMPTY, GRAPH, None), 0, [], [unread_value(internals.storage_id(buffer))])

    @contextmanager
    def _kernel(self, call: GraphCall, launch: Launch, frame: FrameType) -> Iterator[None]:
        """Fingerprint a kernel's inputs before its launch, then hold and record its outputs, share by share."""
        values = ChainMap(dict(frame.f_locals), frame.f_globals)
        sites = [
            self._site(call, Kind.OP, share.source.op, share.source, launch.kernel)
            if share.source
            else self._site(call, Kind.COMPILED, FUSED, None, launch.kernel)
            for share in launch.shares
        ]
        inputs = [
            self._fingerprints.of_all(tensors_in(values[name] for name in share.reads)) for share in launch.shares
        ]
        # The kernel's code is in the key of a pin, since two kernels may have the same op and inputs.
        constants = digest(launch.identity, [values[name] for name in launch.sizes])
        again = self._repeatable(sites[0], launch, values) if self._ops.provokes and self._streams.may_wait() else None
        yield
        for share, site, read in zip(launch.shares, sites, inputs, strict=True):
            made, own = [values[name] for name in share.writes], digest(constants, share.writes)
            if again and share.scatters:
                self._ops.repeater.prefer_other(partial(again, share), made)
            self._ops.hold(site, call.thread, own, read, None, made)
            outputs = self._fingerprints.of_all(made)
            for index, name in enumerate(share.writes):
                if name in call.listing.pieces or (name in share.reads and internals.is_part(made[index])):
                    outputs[index] += IS_PARTIAL
            self._log.emit(site, own, read, outputs)

    def _repeatable(
        self, site: LoggedSite, launch: Launch, values: Mapping[str, Any]
    ) -> Callable[[Share], list[torch.Tensor]] | None:
        """Return a function that runs the kernel again on copies of what it writes.

        Only the first calls of a kernel that scatters get one. For any other call, return None.
        """
        self._launches[site, launch.identity] += 1
        if self._launches[site, launch.identity] > CALLS_TO_PROVOKE or not any(p.scatters for p in launch.shares):
            return None
        names = [name for share in launch.shares for name in share.writes]
        kept = internals.copies([values[name] for name in names])

        def again(share: Share) -> list[torch.Tensor]:
            copies = dict(zip(names, internals.copies(kept), strict=True))
            eval(launch.call, {**values, **copies})
            return [copies[name] for name in share.writes]

        return again

    def _site(self, call: GraphCall, kind: Kind, op: str, source: UserOp | None, *kernel: str) -> LoggedSite:
        context = self._context(call, source)
        around = {name: getattr(context, name) for name in ("module", "module_type", "model", "stack", "boundary")}
        return self._log.vary(call.site, kind=kind, op=op, names=kernel, **around)

    def _context(self, call: GraphCall, source: UserOp | None) -> Context:
        """Return the module and stack to record code from `source` under. With None, they are those of the graph."""
        site = call.site
        module = call.caller.module(*source.module) if call.caller and source and source.module else None
        if module is not None and self._names.of(module) is None and self._log.plan.finds_models:
            # A model that only compiled code ever calls has not been named yet.
            with call.thread.pause():
                self._names.discover(module, sys._getframe(), self._log.frames)
        name = None if module is None else self._names.of(module)
        model = site.model if module is None or name is None else self._names.model_of(module)
        key = site, source, name, model
        if key not in self._contexts:
            graph = Boundary(name=GRAPH, module=site.module, module_type=site.module_type, stack=site.stack, users=True)
            context = Context(
                module=site.module,
                module_type=site.module_type,
                model=model,
                calls=site.calls,
                stack=self._stack(site, source) if source else site.stack,
                boundary=graph,
            )
            named = replace(context, module=name, module_type=type(module).__name__)
            self._contexts[key] = context if name is None else named
        return self._contexts[key]

    def _stack(self, site: Site, source: UserOp) -> tuple[Frame, ...]:
        """Return the real stack up to the compiled function, followed by the stack that Dynamo traced from there."""
        traced = self._log.frames.traced(source.frames)
        starts = (depth for depth, frame in enumerate(site.stack) if frame == site.frame)
        depth = max(starts, default=0)
        same = traced and site.frame and site.frame.file == traced[0].file and traced[0].function in site.frame.function
        return site.stack[: depth if same else depth + 1] + traced
