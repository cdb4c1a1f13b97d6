"""The layers of a report, nested by their dotted names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from detaudit.report.model import Layer, Status
from detaudit.terms import Phase

MAX_DEPTH = 16
_UNFOLDED = 10  # siblings that are always shown
_MILDEST_FIRST = (Status.IDENTICAL, Status.INHERITED, Status.ORIGIN)


@dataclass
class Node:
    """A module, or a stretch of quiet siblings. One that is never called, such as a `ModuleList`, has no layers."""

    name: str
    module_type: str = ""
    layers: dict[Phase, Layer] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    worst: dict[Phase, Status] = field(default_factory=dict)  # here or below

    @property
    def status(self) -> Status:
        return _worst(self.worst.values())

    @property
    def holds_origin(self) -> bool:
        return any(child.status is Status.ORIGIN for child in self.children)


def module_tree(layers: Sequence[Layer]) -> Node:
    root = Node("<models>" if any(layer.model for layer in layers) else "<model>")
    nodes: dict[tuple[str, ...], Node] = {(): root}
    for layer in layers:
        path = tuple(layer.module.split(".", MAX_DEPTH)) if layer.module else ()
        path = (layer.model, *path) if layer.model else path
        for depth in range(len(path) + 1):
            if (node := nodes.get(path[:depth])) is None:
                node = nodes[path[:depth]] = Node(path[depth - 1])
                nodes[path[: depth - 1]].children.append(node)
            node.worst[layer.phase] = _worst([node.worst.get(layer.phase, layer.status), layer.status])
        nodes[path].module_type = layer.module_type
        if _worst([nodes[path].layers.get(layer.phase, layer).status, layer.status]) is layer.status:
            nodes[path].layers[layer.phase] = layer
    for node in nodes.values():
        node.children = _fold(node.children)
    return root


def _fold(siblings: list[Node]) -> list[Node]:
    if len(siblings) <= _UNFOLDED:
        return siblings
    near = {i + offset for i, node in enumerate(siblings) if node.status is Status.ORIGIN for offset in (-1, 0, 1)}
    rows = []
    for keep, indices in groupby(range(len(siblings)), key=near.__contains__):
        stretch = [siblings[index] for index in indices]
        if keep or len(stretch) < 3:
            rows += stretch
        else:
            worst = {p: _worst(found) for p in Phase if (found := [n.worst[p] for n in stretch if p in n.worst])}
            name = f"{stretch[0].name} … {stretch[-1].name}"
            rows.append(Node(name, f"{len(stretch):,} modules", children=stretch, worst=worst))
    return rows


def _worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=_MILDEST_FIRST.index, default=Status.IDENTICAL)
