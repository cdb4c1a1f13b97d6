"""Makes Inductor compile graphs that can be looked into: marked with their sources, and launched kernel by kernel."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from detaudit.record.compiled.marks import PREFIX, Mark, UserOp, Write
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import hook
from detaudit.record.values.fingerprints import digest
from detaudit.trace.notes import Remark

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_TRACING = "set_kernel_post_grad_provenance_tracing"
_NO_GRAPHS = "to look inside compiled code, the search ran the same kernels without CUDA graphs"
# These errors are taken to mean that Inductor's internals are not the ones that this file knows.
_CHANGED = (AttributeError, KeyError, TypeError, ValueError, NotImplementedError)
# This says whether the graphs that Dynamo has cached in this process were compiled with marks.
_marked = False


class _Flow(NamedTuple):
    """What a buffer was computed from, within one kernel."""

    reads: frozenset[str]
    sources: frozenset[UserOp | None]
    scatters: bool = False


def recompile_unless(*, marked: bool) -> None:
    """Make Dynamo forget what earlier runs of this process compiled, unless that agrees with `marked`."""
    global _marked
    if marked != _marked and (dynamo := sys.modules.get("torch._dynamo")):
        dynamo.reset_code_caches()
    _marked = marked


class Provenance:
    def __init__(self, log: EventLog) -> None:
        self._log = log

    def install(self, undo: ExitStack) -> None:
        hook(undo, "torch._inductor.codecache", "FxGraphHashDetails.__init__", _key_by_sources)
        # Each of these modules has its own reference to the function.
        for module in ("debug", "codegen.cpp", "codegen.triton"):
            hook(undo, f"torch._inductor.{module}", _TRACING, _mark_kernel)
        hook(undo, "torch._inductor.scheduler", "Scheduler.codegen_extern_call", _mark_extern)
        hook(undo, "torch._inductor.codegen.cpp", "CppScheduling.codegen_node", _end_kernel_early)
        hook(undo, "torch._inductor.output_code", "CompiledFxGraph.post_compile", self._without_cudagraphs)

    def _without_cudagraphs(
        self, original: Callable[..., None], graph: Any, inputs: Any, constants: Any, options: dict[str, Any], /
    ) -> None:
        """Switch CUDA graphs off for a compiled graph, since a replay runs no Python that could be traced.

        This happens after the code is generated, so the kernels stay the same.
        """
        if wanted := options.get("cudagraphs"):
            options = options | {"cudagraphs": type(wanted)(False)}
            if graph.cudagraph_info is not None:
                self._log.note_once(Remark(text=_NO_GRAPHS))
        original(graph, inputs, constants, options)


def source_of(node: Any) -> UserOp | None:
    """Return the op of the user's that a node of an FX graph came from, if Inductor knows it."""
    frames = tuple((file, int(line), name) for file, line, name in _FRAME.findall(node.meta.get("stack_trace") or ""))
    op = node.meta.get("original_aten") or node.target
    if not frames or not hasattr(op, "overloadpacket"):
        return None
    return UserOp(str(op.overloadpacket), frames, _module_of(node))


def _module_of(node: Any) -> tuple[str, str] | None:
    calls = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not calls:
        return None
    path, kind = list(calls.values())[-1]
    return path, kind.__name__ if isinstance(kind, type) else str(kind).rpartition(".")[2]


def _key_by_sources(original: Callable[..., None], details: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    """Add the user's lines and modules to Inductor's cache key.

    The key ignores them, so a cache hit could bring the marks of another file, or of an older version of this one.
    """
    original(details, module, *args, **kwargs)
    graphs = [each.graph for each in module.modules() if hasattr(each, "graph")] if module is not None else []
    nodes = [node for graph in graphs for node in graph.nodes]
    details.detaudit = PREFIX, digest([(node.meta.get("stack_trace"), _module_of(node)) for node in nodes])


def _lowering() -> Any:
    """Return the graph that Inductor is compiling now."""
    return sys.modules["torch._inductor.virtualized"].V.graph


def _made_by(operation: Any) -> UserOp | None:
    """Return the op of the user's that one of Inductor's operations came from.

    Its origins are its own FX node and the nodes that were inlined into it. Those all come earlier, so its own is the
    last.
    """
    return source_of(max(operation.origins)) if operation.origins else None


def _mark_extern(original: Callable[..., None], scheduler: Any, node: Any, /) -> None:
    wrapper = _lowering().wrapper_code
    try:
        source = _made_by(node.node)
    except _CHANGED:
        source = None
    wrapper.writeline(f"{wrapper.comment} {Mark(source=source).encode()}")
    original(scheduler, node)
    wrapper.writeline(f"{wrapper.comment} {Mark().encode()}")


def _mark_kernel(original: Callable[..., Any], schedule: Any, kernel: str, /, is_extern: bool = False) -> Any:
    """Append a mark to a kernel's debug handle, which Inductor writes in a comment just before the kernel's call."""
    handle = original(schedule, kernel, is_extern=is_extern)
    if is_extern or isinstance(handle, str):
        return handle
    try:
        nodes = [node for each in schedule if hasattr(each, "get_nodes") for node in each.get_nodes()]
        return f"{handle or 0} {Mark(kernel, tuple(_writes(nodes))).encode()}"
    except _CHANGED:
        return handle


def _writes(nodes: list[Any]) -> Iterator[Write]:
    """Follow the data through the fused nodes of a kernel, and yield a `Write` for each buffer.

    Yield nothing if the nodes read unwritten memory.
    """
    ir, lowering = sys.modules["torch._inductor.ir"], _lowering()
    real = lowering.scheduler.mutation_real_name
    flows: dict[str, _Flow] = {}
    for node in nodes:
        reads = {real.get(dep.name, dep.name) for dep in node.read_writes.reads if type(dep).__name__ != "WeakDep"}
        for name in reads - flows.keys():
            buffer = lowering.name_to_buffer.get(name)
            if isinstance(buffer, ir.ComputedBuffer) and buffer.is_no_op() and not buffer.is_zero_elements():
                return
        before = [flows.get(name) or _Flow(frozenset([name]), frozenset()) for name in reads]
        loops = getattr(node.node, "data", None)
        scatters = isinstance(loops, ir.Scatter)
        sources = set() if scatters else {source for flow in before for source in flow.sources}
        # A node that is not pointwise is a reduction, a scan, a sort or a template.
        if scatters or not isinstance(loops, ir.Pointwise):
            sources.add(_made_by(node.node))
        flow = _Flow(frozenset(name for flow in before for name in flow.reads), frozenset(sources), scatters)
        for name in node.get_buffer_names():
            # The old entry is removed, so that the buffer that is written last comes last.
            flows.pop(name := real.get(name, name), None)
            flows[name] = flow
    for name, (inputs, found, scatters) in flows.items():
        yield Write(name, tuple(sorted(inputs)), next(iter(found)) if len(found) == 1 else None, scatters)


def _end_kernel_early(original: Callable[..., None], backend: Any, node: Any, /) -> None:
    """Start a new C++ function after a loop whose output a later loop could read unseen.

    Inductor strings independent loops together only to save calls, so no loop changes. With Triton, each loop is a
    kernel of its own already.
    """
    original(backend, node)
    scatter = sys.modules["torch._inductor.ir"].Scatter
    for each in node.get_nodes():
        if isinstance(getattr(each.node, "data", None), scatter) or any(b.get_aliases() for b in each.get_outputs()):
            backend._set_flush_status(True)
