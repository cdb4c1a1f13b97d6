"""Lets the finalizers that the garbage collector calls run as they would without the recorder.

The collector starts at any allocation, so also in the middle of an event, and at other places in each run. What it
calls is therefore not recorded.
"""

import gc
import threading
from contextlib import ExitStack

from detaudit.record import keys
from detaudit.record.log.event_log import EventLog


class Finalizers:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._outside_ops = keys.excluded_keys()
        self._collecting = ExitStack()  # only one collection runs at a time

    def install(self, undo: ExitStack) -> None:
        gc.callbacks.append(self._on_collection)
        undo.callback(gc.callbacks.remove, self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        self._collecting.close()
        thread = self._log.threads.get(threading.get_ident())
        if phase == "start" and thread is not None:
            self._collecting.enter_context(thread.pause())
            if keys.is_inside_op():
                self._collecting.enter_context(keys.excluding_only(self._outside_ops))
