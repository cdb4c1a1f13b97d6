"""Notes the small sets of strings that the program iterates over, so that a later run can get them reordered.

The auditor reads these notes, and chooses a hash seed under which the sets begin with another member.

Python has no hook for iterating over a set, which is called a "walk" here. It calls the C function that the type's
`tp_iter` points to, so that pointer is changed with `ctypes`. It then leads to `__pos__`, which is defined in Python.
"""

import ctypes
import os

# `posix` has the functions that `os` had before the recorder wrapped them.
import posix
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from detaudit.record import child_environment
from detaudit.record.frames import behind_probe, is_own
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import patch, wrap
from detaudit.trace.names import HASH_SEED_VARIABLE, is_fixed_hash_seed
from detaudit.trace.notes import ByAddress
from detaudit.trace.plan import Hold, HoldKind, LineRun
from detaudit.trace.walks import SetWalk, walks_file

# A set is small if it has at most this many members.
_MOST_MEMBERS = 12
_MOST_SETS_OF_AN_INSTRUCTION = 4
# A set's first hash table has this many slots, which lie inside the set object itself.
_FIRST_SLOTS = 8
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A slot of the table has a pointer and a hash.
_SLOT_BYTES = 2 * _WORD
# These are the numbers of `tp_iter` and `nb_positive` in Python's stable interface.
_ITER_SLOT = 62
_POSITIVE_SLOT = 32
# Python does not reserve this tool id of `sys.monitoring`.
_MONITORING_TOOL = 4
# Both types iterate in the same way. These methods stay unchanged, and so give the real iterators.
_PLAIN_WALKS: dict[type, Any] = {set: set.__iter__, frozenset: frozenset.__iter__}
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))


class _CallsPositive:
    """Exists only for its `nb_positive` slot, the C function that looks up `__pos__` on an object and calls it."""

    def __pos__(self) -> None: ...


class SmallSets:
    """Watches one process's walks over sets, and appends them to the run's file of walks."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        # Each of these has whether the user's code walked the set, and then its sorted members.
        self._seen: set[tuple[object, ...]] = set()
        # This counts the sets that each instruction has walked, by its address.
        self._counts: Counter[int] = Counter()
        # While a thread notes one set, the walks that this itself makes are ignored.
        self._noting = threading.local()

    def install(self, undo: ExitStack) -> None:
        plan = self._log.plan
        chosen = plan.chosen_seed
        has_chosen_seed = chosen is not None and os.environ.get(HASH_SEED_VARIABLE) == str(chosen.number)
        if chosen and has_chosen_seed:
            child_environment.hide(HASH_SEED_VARIABLE, shown=chosen.shown, is_inherited=chosen.is_inherited)
        # A later run can have this run's hashes only if the auditor knows the seed of each interpreter.
        self._log.kept.list(Hold(HoldKind.HASH_SEED), is_whole=has_chosen_seed)
        is_held = bool(plan.holds_of(HoldKind.HASH_SEED))
        if is_fixed_hash_seed(os.environ) and not is_held:
            return
        for kind, plain_walk in _PLAIN_WALKS.items():
            _redirect_iteration(undo, kind, property(partial(self._walk_of, plain_walk)))
        wrap(undo, set, "pop", self._pop)
        if monitoring := getattr(sys, "monitoring", None):
            self._watch_shortcuts(undo, monitoring)

    def _walk_of(self, plain_walk: Any, members: Any) -> Callable[[], Iterator[object]]:
        """Note a set that is about to be walked, and return the function that starts the walk.

        Python itself calls that function. So no Python code runs between the start and the walk, in which another
        thread could change the set.
        """
        if type(members) in _PLAIN_WALKS and 1 < len(members) <= _MOST_MEMBERS:
            self._note(members, sys._getframe().f_back)
        return partial(plain_walk, members)

    def _pop(self, original: Callable[[Any], object], members: Any, /) -> object:
        if type(members) is set and 1 < len(members) <= _MOST_MEMBERS:
            self._note(members, sys._getframe(1).f_back)
        return original(members)

    def _watch_shortcuts(self, undo: ExitStack, monitoring: Any) -> None:
        """Watch the calls that read a set's table without iterating: `dict.fromkeys`, and `list` from Python 3.13."""
        if monitoring.get_tool(_MONITORING_TOOL) is not None:
            return
        monitoring.use_tool_id(_MONITORING_TOOL, "detaudit")
        undo.callback(monitoring.free_tool_id, _MONITORING_TOOL)
        callback = partial(self._on_call, monitoring.DISABLE)
        monitoring.register_callback(_MONITORING_TOOL, monitoring.events.CALL, callback)
        monitoring.set_events(_MONITORING_TOOL, monitoring.events.CALL)
        undo.callback(monitoring.set_events, _MONITORING_TOOL, 0)

    def _on_call(self, never_again: object, code: CodeType, offset: int, called: Any, argument: Any) -> object:
        """Handle a `CALL` event of `sys.monitoring`. Returning `never_again` switches it off for that instruction."""
        is_from_keys = type(called) is BuiltinFunctionType and called.__qualname__ == "dict.fromkeys"
        if called is not list and not is_from_keys:
            return never_again
        if type(argument) in _PLAIN_WALKS and 1 < len(argument) <= _MOST_MEMBERS:
            self._note(argument, sys._getframe().f_back)
        return None

    def _note(self, members: Any, caller: FrameType | None) -> None:
        if caller is None:
            return
        caller = behind_probe(caller)
        instruction = id(caller.f_code) + caller.f_lasti
        if self._counts[instruction] >= _MOST_SETS_OF_AN_INSTRUCTION:
            return
        if getattr(self._noting, "is_on", False):
            return
        self._noting.is_on = True
        try:
            # Another thread may have changed the set, or the stack may be full.
            with suppress(RuntimeError, OSError):
                self._write(members, caller, instruction)
        finally:
            self._noting.is_on = False

    def _write(self, members: Any, caller: FrameType, instruction: int) -> None:
        """Write the set down, if it holds only strings and has not been written yet."""
        kind = type(members)
        file = caller.f_code.co_filename
        walked = tuple(_PLAIN_WALKS[kind](members))
        # Another thread may have emptied the set.
        if not walked:
            return
        # `isinstance` and `str` are avoided, since both can run a member's own code.
        by_user = self._log.frames.is_user(file)
        if not all(issubclass(type(member), str) for member in walked):
            if by_user and isinstance(self._log.plan.kind, LineRun):
                self._log.note_once(ByAddress())
            return
        texts = [str.__str__(member) for member in walked]
        key = (by_user, *sorted(texts))
        if key in self._seen:
            return
        self._counts[instruction] += 1
        # Libraries walk hundreds of sets as they are imported, and no one seed reorders them all.
        if is_own(file) or self._log.frames.is_importing(caller):
            return
        self._seen.add(key)
        table_bytes = members.__sizeof__() - kind.__basicsize__
        slots = table_bytes // _SLOT_BYTES or _FIRST_SLOTS
        walk = SetWalk(sys.executable, self._log.identity.guess_name(), by_user, slots, texts)
        path = walks_file(self._log.run.store, self._log.run.number)
        descriptor = posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            posix.write(descriptor, walk.encoded())
        finally:
            posix.close(descriptor)


def _redirect_iteration(undo: ExitStack, kind: type, walk: property) -> None:
    """Send each iteration over this type through `__pos__`, which a set has no other use for.

    `__iter__` stays the object that libraries know.
    """
    # The type object is viewed as an array of pointers, and `tp_iter` is found in it by its value.
    word_count = type.__sizeof__(kind) // _WORD
    words = (ctypes.c_void_p * word_count).from_address(id(kind))
    plain = _get_slot(kind, _ITER_SLOT)
    index = list(words).index(plain)
    # This plain `__pos__` stays after the run, since a subclass in C may have inherited the changed pointer.
    patch(ExitStack(), kind, "__pos__", _PLAIN_WALKS[kind])
    patch(undo, kind, "__pos__", walk)
    words[index] = _get_slot(_CallsPositive, _POSITIVE_SLOT)
    undo.callback(words.__setitem__, index, plain)
