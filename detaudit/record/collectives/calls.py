"""Works out from a collective's arguments what it reads and fills, and whose inputs decide what it delivers."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist

from detaudit.record.signatures import Signature, fingerprint, sort, tensors_in

# c10d's schemas do not say what is written.
_IN_PLACE = {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"}
_SENDS, _RECEIVES = {"send", "isend"}, {"recv_", "recv_any_source_", "irecv"}
_BATCH = "batch_p2p_ops"
_FROM_ROOT = {"broadcast", "broadcast_", "scatter_"}
_ON_A_COPY = {"all_reduce", "all_reduce_coalesced", "broadcast"}
_NO_DATA = {"barrier", "monitored_barrier_", "check_for_nan"}
_GROUP = ("process_group", "group_name")
_NO_EFFECT_ON_VALUES = {*_GROUP, "async_op", "timeout"}


class Ends(Enum):
    """How a program learns that the work is done."""

    BY_WORK = auto()  # from the handle that the op returns
    BY_WAIT_TENSOR = auto()
    ON_RETURN = auto()


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    name: str
    members: tuple[int, ...]  # global ranks
    rank: int  # this process, within the group
    size: int
    on_nccl: bool  # for the device of the call
    is_bound: bool  # to a device, when it was made


@dataclass(frozen=True, kw_only=True)
class CollectiveCall:
    sent: list[torch.Tensor]
    filled: list[torch.Tensor]  # arguments that it writes
    constants: int
    group: RankGroup | None
    senders: range  # ranks within the group; empty if they are not known, as between two points
    ends: Ends
    copies: bool  # it has read what it sends by the time it returns
    returns_data: bool
    between_points: bool
    peer: int | None  # of a send or a receive
    asynchronous: bool  # by its arguments; before torch 2.8, every call is
    device: torch.device | None

    @property
    def read_late(self) -> list[torch.Tensor]:
        """What it may still be reading when it has returned. Any other layout is copied first, or refused."""
        return [] if self.copies else [tensor for tensor in self.sent if has_memory(tensor) and tensor.is_contiguous()]

    @property
    def on_nccl(self) -> bool:
        return self.group is not None and self.group.on_nccl

    @property
    def sends(self) -> bool:
        return self.group is not None and self.group.rank in self.senders

    def received(self, result: Any) -> list[torch.Tensor]:
        """The memory that holds its outputs, once the work is done."""
        returned = tensors_in([result]) if self.returns_data else []
        tensors = {id(tensor): tensor for tensor in (*self.filled, *returned)}.values()
        return [tensor for tensor in tensors if has_memory(tensor)]


def has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta and tensor.numel() > 0


def describe(op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CollectiveCall:
    namespace, _, short = op.name.partition(".")
    named = dict(op.named(args, kwargs))
    device = next((tensor.device for tensor in tensors_in(named.values())), None)
    group = _group(next((named[name] for name in _GROUP if name in named), None), device)
    sent, filled = _memory(op, short, named)
    between_points = short in _SENDS or short in _RECEIVES or short == _BATCH
    senders = range(group.size if group and not between_points else 0)
    if group and short in _FROM_ROOT:
        root = named.get("root_rank", named.get("src", 0))
        senders = range(root, root + 1)
        if group.rank != root:
            sent = []
        elif short == "broadcast_":
            filled = []
    ends = Ends.BY_WAIT_TENSOR if "c10d_functional" in namespace else Ends.ON_RETURN
    return CollectiveCall(
        sent=sent,
        filled=filled,
        constants=_constants(named, group),
        group=group,
        senders=senders,
        ends=Ends.BY_WORK if namespace == "c10d" else ends,
        copies=short in _ON_A_COPY,
        returns_data=namespace != "c10d" and not between_points and not op.written,
        between_points=between_points,
        peer=named.get("dst", named.get("src")) if short in _SENDS | _RECEIVES else None,
        asynchronous=named.get("async_op", True),
        device=device,
    )


def work_of(result: Any) -> Any:
    """The handle that the program will get. NCCL gives none for work that it has put on the current stream."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)


def _memory(op: Signature, short: str, named: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The arguments that are read, and those that are written."""
    if short in _NO_DATA:
        return [], []
    if short == _BATCH:
        pairs = list(zip(named["op_list"], named["tensors"], strict=False))
        return [t for how, t in pairs if how in _SENDS], [t for how, t in pairs if how in _RECEIVES]
    outputs = {name for name in named if name.startswith("out") or short in _RECEIVES}
    written = outputs | op.written | ({"tensors"} if short in _IN_PLACE else set())
    return (
        tensors_in(value for name, value in named.items() if name not in outputs),
        tensors_in(value for name, value in named.items() if name in written),
    )


def _constants(named: dict[str, Any], group: RankGroup | None) -> int:
    values = [value for name, value in named.items() if name not in _NO_EFFECT_ON_VALUES]
    if reduction := getattr(named.get("reduce_op"), "op", None):  # torch 2.7 does not tell which it is
        values.append(reduction())
    constants: list[object] = [group and group.members]
    sort(values, [], constants)
    return fingerprint(constants)


def _group(argument: Any, device: torch.device | None) -> RankGroup | None:
    try:
        if isinstance(argument, str):
            argument = torch._C._distributed_c10d._resolve_process_group(argument)  # type: ignore[arg-type]
        elif isinstance(argument, torch.ScriptObject):
            argument = dist.ProcessGroup.unbox(argument)
        if not isinstance(argument, dist.ProcessGroup):
            return None
        name = argument.group_name
    except RuntimeError:  # a group without a name; or no such group, which the op itself will say
        return None
    members: list[int] = []
    with suppress(KeyError, ValueError):  # one that was built by hand is not registered
        members = dist.get_process_group_ranks(argument)
    return RankGroup(
        name=name,
        members=tuple(members),
        rank=argument.rank(),
        size=argument.size(),
        on_nccl=_is_on_nccl(argument, device),
        is_bound=argument.bound_device_id is not None,
    )


def _is_on_nccl(group: Any, device: torch.device | None) -> bool:
    try:
        return device is not None and device.type == "cuda" and group._get_backend(device).name() == "nccl"
    except RuntimeError:  # a group that is written in Python has no backend
        return False
