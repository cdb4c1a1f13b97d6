"""Keeps the finalizers that the garbage collector calls out of the trace.

A collection can start at any allocation, so also while an event is being recorded, and at other places in each run.
Recording is therefore paused during a collection, and the finalizers run as they would without the recorder.
"""

import gc
import threading
from contextlib import ExitStack

from detaudit.record import keys
from detaudit.record.log.event_log import EventLog


class Finalizers:
    """Pauses a thread's recording from the start of each of its collections to the end."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._keys_outside_ops = keys.excluded_keys()
        # One stack serves all threads, since only one collection runs at a time.
        self._collecting = ExitStack()

    def install(self, undo: ExitStack) -> None:
        gc.callbacks.append(self._on_collection)
        undo.callback(gc.callbacks.remove, self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        # This undoes what the start of the latest collection did.
        self._collecting.close()
        thread = self._log.threads.get(threading.get_ident())
        if phase == "start" and thread is not None:
            self._collecting.enter_context(thread.pause())
            # Torch switches autograd and autocast off while a mode handles an op. A finalizer expects them on.
            if keys.is_inside_op():
                self._collecting.enter_context(keys.excluding_only(self._keys_outside_ops))
