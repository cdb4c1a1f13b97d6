"""Makes Inductor compile graphs that can be looked into: annotated, and launched kernel by kernel."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from detaudit.record.compiled.annotations import PREFIX, Annotation, UserOp, Write
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import hook
from detaudit.record.values.fingerprints import digest
from detaudit.trace.notes import Remark

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_TRACING = "set_kernel_post_grad_provenance_tracing"
_NO_GRAPHS = "to look inside compiled code, the search ran the same kernels without CUDA graphs"
# These errors are taken to mean that Inductor's internals are not the ones that this file knows.
_INDUCTOR_HAS_CHANGED = (AttributeError, KeyError, TypeError, ValueError, NotImplementedError)
# This says whether the graphs that Dynamo has cached in this process were compiled with annotations.
_are_cached_graphs_annotated = False


class _Flow(NamedTuple):
    """What a buffer was computed from, within one kernel."""

    reads: frozenset[str]
    # These are the ops on the way whose result can depend on the order of work.
    sources: frozenset[UserOp | None]
    scatters: bool


def recompile_unless(*, annotated: bool) -> None:
    """Make Dynamo forget what earlier runs of this process compiled, unless that agrees with `annotated`."""
    global _are_cached_graphs_annotated
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo and annotated != _are_cached_graphs_annotated:
        dynamo.reset_code_caches()
    _are_cached_graphs_annotated = annotated


class Provenance:
    def __init__(self, log: EventLog) -> None:
        self._log = log

    def install(self, undo: ExitStack) -> None:
        hook(undo, "torch._inductor.codecache", "FxGraphHashDetails.__init__", _add_sources_to_key)
        # Each of these modules has its own reference to the function.
        for module in ("debug", "codegen.cpp", "codegen.triton"):
            hook(undo, f"torch._inductor.{module}", _TRACING, _annotate_kernel)
        hook(undo, "torch._inductor.scheduler", "Scheduler.codegen_extern_call", _annotate_op_call)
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
    stack_trace = node.meta.get("stack_trace") or ""
    frames = tuple((file, int(line), function) for file, line, function in _FRAME.findall(stack_trace))
    op = node.meta.get("original_aten") or node.target
    if not frames or not hasattr(op, "overloadpacket"):
        return None
    return UserOp(str(op.overloadpacket), frames, _module_of(node))


def _module_of(node: Any) -> tuple[str, str] | None:
    """Return Dynamo's expression for the innermost module of a node, and the name of its class."""
    calls = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not calls:
        return None
    expression, module_class = list(calls.values())[-1]
    if isinstance(module_class, type):
        return expression, module_class.__name__
    # The class is given by its dotted name.
    return expression, str(module_class).rpartition(".")[2]


def _add_sources_to_key(original: Callable[..., None], details: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    """Add the user's lines and modules to Inductor's cache key.

    The key ignores them, so a cache hit could bring the annotations of another file, or of this one before an edit.
    """
    original(details, module, *args, **kwargs)
    nodes = []
    if module is not None:
        for submodule in module.modules():
            if hasattr(submodule, "graph"):
                nodes.extend(submodule.graph.nodes)
    # Inductor hashes every attribute of `details`.
    details.detaudit = PREFIX, digest([(node.meta.get("stack_trace"), _module_of(node)) for node in nodes])


def graph_being_compiled() -> Any:
    return sys.modules["torch._inductor.virtualized"].V.graph


def _source_of_operation(operation: Any) -> UserOp | None:
    """Return the op of the user's that one of Inductor's operations came from.

    Its origins are its own FX node and the nodes that were inlined into it. Those all come earlier, so its own is the
    last.
    """
    if not operation.origins:
        return None
    return source_of(max(operation.origins))


def _annotate_op_call(original: Callable[..., None], scheduler: Any, node: Any, /) -> None:
    """Write annotations before and after the lines that call an op through the dispatcher."""
    wrapper = graph_being_compiled().wrapper_code
    try:
        source = _source_of_operation(node.node)
    except _INDUCTOR_HAS_CHANGED:
        source = None
    wrapper.writeline(f"{wrapper.comment} {Annotation(source=source).encode()}")
    original(scheduler, node)
    wrapper.writeline(f"{wrapper.comment} {Annotation().encode()}")


def _annotate_kernel(original: Callable[..., Any], schedule: Any, kernel: str, /, is_extern: bool = False) -> Any:
    """Append an annotation to a kernel's debug handle, which Inductor writes in a comment just before its call."""
    handle = original(schedule, kernel, is_extern=is_extern)
    if is_extern or isinstance(handle, str):
        return handle
    try:
        nodes = []
        for entry in schedule:
            if hasattr(entry, "get_nodes"):
                nodes.extend(entry.get_nodes())
        annotation = Annotation(kernel, _writes(nodes))
        return f"{handle or 0} {annotation.encode()}"
    except _INDUCTOR_HAS_CHANGED:
        return handle


def _writes(nodes: list[Any]) -> tuple[Write, ...]:
    """Follow the data through the fused nodes of a kernel, and return a `Write` for each buffer.

    Return nothing if the nodes read unwritten memory.
    """
    # Inductor gives a buffer a new name each time that it is written. This maps those names to the real one.
    real_names = graph_being_compiled().scheduler.mutation_real_name
    flows: dict[str, _Flow] = {}
    for node in nodes:
        # A weak dependency only orders two nodes, and carries no data.
        dependencies = [read for read in node.read_writes.reads if type(read).__name__ != "WeakDep"]
        reads = {real_names.get(read.name, read.name) for read in dependencies}
        if any(_is_unwritten(name) for name in reads - flows.keys()):
            return ()
        flow = _flow_through(node, reads, flows)
        for name in node.get_buffer_names():
            buffer = real_names.get(name, name)
            # The old entry is removed, so that the buffer that is written last comes last.
            flows.pop(buffer, None)
            flows[buffer] = flow
    return tuple(_as_write(buffer, flow) for buffer, flow in flows.items())


def _is_unwritten(name: str) -> bool:
    """Return whether a buffer has elements and is only allocated, as by `torch.empty`."""
    ir = sys.modules["torch._inductor.ir"]
    buffer = graph_being_compiled().name_to_buffer.get(name)
    return isinstance(buffer, ir.ComputedBuffer) and buffer.is_no_op() and not buffer.is_zero_elements()


def _flow_through(node: Any, reads: set[str], flows: dict[str, _Flow]) -> _Flow:
    """Return what a node's outputs are computed from. `flows` has the buffers that the kernel has written so far."""
    ir = sys.modules["torch._inductor.ir"]
    inputs: set[str] = set()
    sources: set[UserOp | None] = set()
    for name in reads:
        if name in flows:
            inputs |= flows[name].reads
            sources |= flows[name].sources
        else:
            inputs.add(name)
    loops = getattr(node.node, "data", None)
    scatters = isinstance(loops, ir.Scatter)
    if scatters:
        sources = {_source_of_operation(node.node)}
    elif not isinstance(loops, ir.Pointwise):
        # A node that is not pointwise is a reduction, a scan, a sort or a template.
        sources.add(_source_of_operation(node.node))
    return _Flow(frozenset(inputs), frozenset(sources), scatters)


def _as_write(buffer: str, flow: _Flow) -> Write:
    source = None
    if len(flow.sources) == 1:
        (source,) = flow.sources
    return Write(buffer, tuple(sorted(flow.reads)), source, flow.scatters)


def _end_kernel_early(original: Callable[..., None], backend: Any, node: Any, /) -> None:
    """Start a new C++ function after a loop whose output a later loop could read unseen.

    Inductor strings independent loops together only to save calls, so no loop changes. With Triton, each loop is a
    kernel of its own already.
    """
    original(backend, node)
    ir = sys.modules["torch._inductor.ir"]
    for part in node.get_nodes():
        scatters = isinstance(getattr(part.node, "data", None), ir.Scatter)
        if scatters or any(buffer.get_aliases() for buffer in part.get_outputs()):
            backend._set_flush_status(True)
