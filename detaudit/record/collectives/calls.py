"""Works out from a collective's arguments what it reads and fills, and whose inputs decide what it delivers."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist

from detaudit.record.signatures import Signature, fingerprint, sort, tensors_in

# These ops write their `tensors` argument, though c10d's schemas do not say so.
_IN_PLACE = {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"}
_SENDS, _RECEIVES = {"send", "isend"}, {"recv_", "recv_any_source_", "irecv"}
_BATCH = "batch_p2p_ops"
_FROM_ROOT = {"broadcast", "broadcast_", "scatter_"}
# These functional collectives copy their input and work on the copy.
_ON_A_COPY = {"all_reduce", "all_reduce_coalesced", "broadcast"}
_NO_DATA = {"barrier", "monitored_barrier_", "check_for_nan"}
_GROUP = ("process_group", "group_name")
_NO_EFFECT_ON_VALUES = {*_GROUP, "async_op", "timeout"}


class Ends(Enum):
    """How a program learns that the work is done."""

    # It waits on the `Work` handle that the op returns.
    BY_WORK = auto()
    BY_WAIT_TENSOR = auto()
    ON_RETURN = auto()


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    name: str
    # The members are given by their global ranks.
    members: tuple[int, ...]
    # This is the rank of this process within the group.
    rank: int
    size: int
    # This says that the group's backend for the call's device is NCCL.
    on_nccl: bool
    # This says that the group was made with a `device_id`.
    is_bound: bool


@dataclass(frozen=True, kw_only=True)
class CollectiveCall:
    """One call of a collective, described in the same terms for every op."""

    sent: list[torch.Tensor]
    # These are the arguments that the call writes.
    filled: list[torch.Tensor]
    # This is a hash of the group's members and of the other arguments that are not tensors and can affect values.
    constants: int
    group: RankGroup | None
    # The inputs of these ranks of the group decide the outputs. It is empty if they are not known, as for a receive.
    senders: range
    ends: Ends
    # This says that the op has read its inputs by the time it returns.
    copies: bool
    returns_data: bool
    # This is true of point-to-point ops: sends, receives and batches of them.
    between_points: bool
    peer: int | None
    # This goes by the op's arguments. Before torch 2.8, every call is asynchronous.
    asynchronous: bool
    device: torch.device | None

    @property
    def read_late(self) -> list[torch.Tensor]:
        """The inputs that the work may still be reading after the call has returned.

        An input that is not contiguous is copied first, or refused.
        """
        return [] if self.copies else [tensor for tensor in self.sent if has_memory(tensor) and tensor.is_contiguous()]

    @property
    def on_nccl(self) -> bool:
        return self.group is not None and self.group.on_nccl

    @property
    def sends(self) -> bool:
        return self.group is not None and self.group.rank in self.senders

    def received(self, result: Any) -> list[torch.Tensor]:
        """Return the tensors that will hold the outputs once the work is done, given what the op returned."""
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
    """Return the handle that the program will get. NCCL gives none for work that it puts on the current stream."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)


def _memory(op: Signature, short: str, named: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the tensor arguments that the op reads, and those that it writes."""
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
    # Torch 2.7 does not tell which reduction it is.
    if reduction := getattr(named.get("reduce_op"), "op", None):
        values.append(reduction())
    constants: list[object] = [group and group.members]
    sort(values, [], constants)
    return fingerprint(constants)


def _group(argument: Any, device: torch.device | None) -> RankGroup | None:
    """Describe a group that is given by name or as an object. Return None if it cannot be identified."""
    try:
        if isinstance(argument, str):
            argument = torch._C._distributed_c10d._resolve_process_group(argument)  # type: ignore[arg-type]
        elif isinstance(argument, torch.ScriptObject):
            argument = dist.ProcessGroup.unbox(argument)
        if not isinstance(argument, dist.ProcessGroup):
            return None
        name = argument.group_name
    except RuntimeError:
        # The group has no name, or there is no such group. In that case the op itself will raise the error.
        return None
    members: list[int] = []
    # A group that was built by hand is not registered.
    with suppress(KeyError, ValueError):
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
    except RuntimeError:
        # A group that is written in Python has no backend.
        return False
