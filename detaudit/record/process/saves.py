"""Notices what the program saves. It imports no torch, since a saving function may be imported before torch."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from detaudit.record.log.event_log import EventLog
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import hook
from detaudit.trace.names import WHOLE_RESULTS


class Saver(NamedTuple):
    """A function that saves. A tensor that is pickled in any other way is seen by `watch/reads.py`.

    `saved` picks the positional arguments that hold what is saved, and `keywords` the keyword arguments, with None for
    all. Without `any_caller`, only calls from the user's code count, since libraries use the function for their own
    ends.
    """

    module: str
    name: str
    saved: slice
    keywords: tuple[str, ...] | None
    revision: int = WHOLE_RESULTS
    any_caller: bool = True


_FIRST, _SECOND, _REST = slice(0, 1), slice(1, 2), slice(1, None)
_SAVERS = (
    Saver("torch", "save", _FIRST, ("obj",), revision=1),
    Saver("safetensors.torch", "save_file", _FIRST, ("tensors",), revision=1),
    Saver("pickle", "dump", _FIRST, ("obj",), revision=1, any_caller=False),
    Saver("torch.serialization", "save", _FIRST, ("obj",)),
    Saver("torch.jit", "save", _FIRST, ("m",)),
    Saver("torch.jit", "save_jit_module_to_flatbuffer", _FIRST, ("m",)),
    Saver("torch.jit", "RecursiveScriptModule.save", _FIRST, ()),
    Saver("torch.jit", "RecursiveScriptModule.save_to_buffer", _FIRST, ()),
    Saver("torch.jit", "RecursiveScriptModule._save_for_lite_interpreter", _FIRST, ()),
    Saver("torch.export", "save", _FIRST, ("ep",)),
    Saver("torch.onnx", "export", _FIRST, ("model",)),
    Saver("torch.package", "PackageExporter.save_pickle", slice(3, 4), ("obj",)),
    Saver("safetensors.torch", "save", _FIRST, ("tensors",)),
    Saver("safetensors.numpy", "save_file", _FIRST, ("tensor_dict",)),
    Saver("joblib", "dump", _FIRST, ("value",), any_caller=False),
    Saver("numpy", "save", _SECOND, ("arr",), any_caller=False),
    Saver("numpy", "savetxt", _SECOND, ("X",), any_caller=False),
    Saver("numpy", "savez", _REST, None, any_caller=False),
    Saver("numpy", "savez_compressed", _REST, None, any_caller=False),
)


class Saves:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        # This takes the saved value, the thread, the frame and the revision. It is set once torch is loaded.
        self.record: Callable[[object, ThreadState, FrameType, int], AbstractContextManager[None]] | None = None

    def install(self, undo: ExitStack) -> None:
        for saver in _SAVERS:
            hook(undo, saver.module, saver.name, partial(self._save, saver))

    def _save(self, saver: Saver, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if not self.record or thread.paused or not (saver.any_caller or self._log.frames.by_user(sys._getframe())):
            return original(*args, **kwargs)
        if saver.keywords is None:
            saved: object = dict(enumerate(args[saver.saved])) | {k: v for k, v in kwargs.items() if k != "file"}
        else:
            given = [*args[saver.saved], *(kwargs[k] for k in saver.keywords if k in kwargs)]
            saved = given[0] if given else None
        with self.record(saved, thread, sys._getframe(), saver.revision), thread.pause():
            return original(*args, **kwargs)
