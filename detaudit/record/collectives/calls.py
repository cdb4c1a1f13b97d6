"""Works out from a collective's arguments what it reads and fills, and whose inputs decide what it delivers."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist

from detaudit.record.signatures import Signature, fingerprint, split_arguments, tensors_in

# These ops write their `tensors` argument, though c10d's schemas do not say so.
_IN_PLACE = {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"}
_SENDS = {"send", "isend"}
_RECEIVES = {"recv_", "recv_any_source_", "irecv"}
_BATCH = "batch_p2p_ops"
_FROM_ROOT = {"broadcast", "broadcast_", "scatter_"}
# These functional collectives copy their input and work on the copy.
_ON_A_COPY = {"all_reduce", "all_reduce_coalesced", "broadcast"}
_NO_DATA = {"barrier", "monitored_barrier_", "check_for_nan"}
# These are names of parameters.
_GROUP = ("process_group", "group_name")
_NO_EFFECT_ON_VALUES = {*_GROUP, "async_op", "timeout"}


class Completion(Enum):
    """How a program learns that the work is done."""

    # It waits on the `Work` handle that the op returns.
    BY_HANDLE = auto()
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
    completion: Completion
    # This says that the op has read its inputs by the time it returns.
    copies_inputs: bool
    # This says that the op returns its outputs as new tensors.
    returns_data: bool
    # This is the other rank of a send or a receive.
    peer: int | None
    # This goes by the op's arguments. Before torch 2.8, every call is asynchronous.
    asynchronous: bool
    device: torch.device | None

    @property
    def read_late(self) -> list[torch.Tensor]:
        """The inputs that the work may still be reading after the call has returned.

        An input that is not contiguous is copied first, or refused.
        """
        if self.copies_inputs:
            return []
        return [tensor for tensor in self.sent if has_memory(tensor) and tensor.is_contiguous()]

    @property
    def on_nccl(self) -> bool:
        return self.group is not None and self.group.on_nccl

    @property
    def sender(self) -> int | None:
        """This process's rank within the group, or None if its inputs do not decide the outputs."""
        if self.group is not None and self.group.rank in self.senders:
            return self.group.rank
        return None

    def received(self, result: Any) -> list[torch.Tensor]:
        """Return the tensors that will hold the outputs once the work is done, given what the op returned."""
        outputs = list(self.filled)
        if self.returns_data:
            outputs += tensors_in([result])
        by_id = {id(tensor): tensor for tensor in outputs}
        return [tensor for tensor in by_id.values() if has_memory(tensor)]


def has_memory(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.numel() > 0


def describe(op: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CollectiveCall:
    namespace, _, short_name = op.name.partition(".")
    arguments = dict(op.named(args, kwargs))
    device = next((tensor.device for tensor in tensors_in(arguments.values())), None)
    group_argument = next((arguments[name] for name in _GROUP if name in arguments), None)
    group = _group(group_argument, device)
    sent, filled = _sent_and_filled(op, short_name, arguments)

    has_peer = short_name in _SENDS or short_name in _RECEIVES
    peer = None
    if has_peer:
        peer = arguments.get("dst", arguments.get("src"))
    is_point_to_point = has_peer or short_name == _BATCH

    if group is None or is_point_to_point:
        senders = range(0)
    elif short_name in _FROM_ROOT:
        root = arguments.get("root_rank", arguments.get("src", 0))
        senders = range(root, root + 1)
        if group.rank != root:
            sent = []
        elif short_name == "broadcast_":
            # The root's tensor stays as it is.
            filled = []
    else:
        senders = range(group.size)

    return CollectiveCall(
        sent=sent,
        filled=filled,
        constants=_constants(arguments, group),
        group=group,
        senders=senders,
        completion=_completion(namespace),
        copies_inputs=short_name in _ON_A_COPY,
        returns_data=namespace != "c10d" and not is_point_to_point and not op.written,
        peer=peer,
        asynchronous=arguments.get("async_op", True),
        device=device,
    )


def handle_of(result: Any) -> Any:
    """Return the handle that the program will get. NCCL gives none for work that it puts on the current stream."""
    boxed = result[-1] if isinstance(result, tuple) else result
    if boxed is None:
        return None
    return dist.Work.unbox(boxed)


def _completion(namespace: str) -> Completion:
    if namespace == "c10d":
        return Completion.BY_HANDLE
    if "c10d_functional" in namespace:
        return Completion.BY_WAIT_TENSOR
    return Completion.ON_RETURN


def _sent_and_filled(
    op: Signature, short_name: str, arguments: dict[str, Any]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the tensor arguments that the op reads, and those that it writes."""
    if short_name in _NO_DATA:
        return [], []
    if short_name == _BATCH:
        batch = list(zip(arguments["op_list"], arguments["tensors"], strict=False))
        sent = [tensor for direction, tensor in batch if direction in _SENDS]
        filled = [tensor for direction, tensor in batch if direction in _RECEIVES]
        return sent, filled
    outputs = {name for name in arguments if name.startswith("out") or short_name in _RECEIVES}
    written = outputs | op.written
    if short_name in _IN_PLACE:
        written.add("tensors")
    sent = tensors_in(value for name, value in arguments.items() if name not in outputs)
    filled = tensors_in(value for name, value in arguments.items() if name in written)
    return sent, filled


def _constants(arguments: dict[str, Any], group: RankGroup | None) -> int:
    values = [value for name, value in arguments.items() if name not in _NO_EFFECT_ON_VALUES]
    # Torch 2.7 does not tell which reduction it is.
    if reduction := getattr(arguments.get("reduce_op"), "op", None):
        values.append(reduction())
    members = group.members if group else None
    constants: list[object] = [members]
    split_arguments(values, [], constants)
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
    if device is None or device.type != "cuda":
        return False
    try:
        return bool(group._get_backend(device).name() == "nccl")
    except RuntimeError:
        # A group that is written in Python has no backend.
        return False
