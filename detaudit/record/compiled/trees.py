"""Records graphs that a backend other than Inductor hands to CUDA graph trees, as `backend="cudagraphs"` does.

The trees own all memory that is allocated while they run a graph, so the recorder can do nothing there. But such a
graph is made of ordinary ops. Where ops are watched, the recorder runs them one by one, as the trees themselves do with
a graph that they cannot capture.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from detaudit.record import internals
from detaudit.record.compiled.callers import Callers
from detaudit.record.compiled.generated_code import GeneratedCode
from detaudit.record.compiled.inside import GraphCall, Inside
from detaudit.record.device.streams import Streams
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import hook
from detaudit.record.values.reclaimed import TREES_MODULE
from detaudit.record.watch.attribution import Attribution
from detaudit.terms import GRAPH
from detaudit.trace.notes import Remark
from detaudit.trace.sites import Kind

_NO_GRAPHS = "where ops were watched, those of a compiled function ran one by one, without its CUDA graphs"


class GraphTrees:
    def __init__(
        self, log: EventLog, streams: Streams, attribution: Attribution, inside: Inside, callers: Callers
    ) -> None:
        self._log = log
        self._streams = streams
        self._attribution = attribution
        self._inside = inside
        self._callers = callers

    def install(self, undo: ExitStack) -> None:
        hook(undo, TREES_MODULE, "CUDAGraphTreeManager.__init__", self._run_unrecorded)
        hook(undo, TREES_MODULE, "CUDAGraphTreeManager._run", self._run)

    def _run_unrecorded(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._log.thread().pause(), internals.modes_off(), self._streams.suspended():
            return original(*args, **kwargs)

    def _run(self, original: Callable[..., Any], manager: Any, inputs: list[Any], function: object, /) -> Any:
        thread = self._log.thread()
        # Inductor's own graphs take this branch, since `GraphCalls` records them as a whole.
        if thread.paused or internals.compiling():
            return original(manager, inputs, function)
        if not self._log.plan.watches_ops(thread.depth):
            return self._run_unrecorded(original, manager, inputs, function)
        self._log.note_once(Remark(text=_NO_GRAPHS))
        model = manager.ids_to_funcs[function].model
        if not thread.depth.records_ops:
            return model(inputs)
        module = _fx_graph_behind(model)
        if module is None:
            return model(inputs)
        site = self._attribution.op(Kind.COMPILED, GRAPH, thread, sys._getframe())
        # Such a graph has no generated code.
        call = GraphCall(site, "", GeneratedCode(), self._callers.of(site.phase), thread)
        return self._inside.run_nodes(call, module, inputs)


def _fx_graph_behind(model: Callable[..., Any]) -> torch.fx.GraphModule | None:
    """Return the FX graph inside `model`, if that is a wrapper from one of torch's backends that only runs it."""
    if getattr(model, "__module__", None) != "torch._dynamo.backends.debugging":
        return None
    for cell in getattr(model, "__closure__", None) or ():
        # The cell has the graph itself, or one of its bound methods.
        value = cell.cell_contents
        owner = getattr(value, "__self__", value)
        if isinstance(owner, torch.fx.GraphModule):
            return owner
    return None
