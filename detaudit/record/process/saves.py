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


class Saver(NamedTuple):
    """A function that saves. A tensor that is pickled in any other way is seen by `watch/reads.py`."""

    module: str
    name: str
    # These pick the positional and the keyword arguments that hold what is saved. None stands for all keywords.
    positions: slice
    keywords: tuple[str, ...] | None
    # Programs write their checkpoints with this function, so the tensors that it is given are main results.
    is_checkpoint: bool = False
    # If this is false, only calls from the user's code count, since libraries use the function for their own ends.
    any_caller: bool = True


_FIRST = slice(0, 1)
_SECOND = slice(1, 2)
_REST = slice(1, None)
_SAVERS = (
    Saver("torch", "save", _FIRST, ("obj",), is_checkpoint=True),
    Saver("safetensors.torch", "save_file", _FIRST, ("tensors",), is_checkpoint=True),
    Saver("pickle", "dump", _FIRST, ("obj",), is_checkpoint=True, any_caller=False),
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
    """Wraps each function in the table of savers, and hands what it saves to `on_save`.

    `Process` builds this, and `FilesPlugin` installs it. `WatchPlugin` sets `on_save` once torch is imported.
    """

    def __init__(self, log: EventLog) -> None:
        self._log = log
        # This takes the saved value, the thread, the frame and `is_checkpoint`. The save is made inside its context.
        self.on_save: Callable[[object, ThreadState, FrameType, bool], AbstractContextManager[None]] | None = None

    def install(self, undo: ExitStack) -> None:
        for saver in _SAVERS:
            hook(undo, saver.module, saver.name, partial(self._save, saver))

    def _save(self, saver: Saver, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = self._log.thread()
        if not self.on_save or thread.paused:
            return original(*args, **kwargs)
        if not saver.any_caller and not self._log.frames.by_user(sys._getframe()):
            return original(*args, **kwargs)
        saved = _saved_value(saver, args, kwargs)
        with self.on_save(saved, thread, sys._getframe(), saver.is_checkpoint), thread.pause():
            return original(*args, **kwargs)


def _saved_value(saver: Saver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Return what a call with these arguments saves."""
    if saver.keywords is None:
        by_keyword = {name: value for name, value in kwargs.items() if name != "file"}
        return dict(enumerate(args[saver.positions])) | by_keyword
    given = list(args[saver.positions])
    given += [kwargs[name] for name in saver.keywords if name in kwargs]
    return given[0] if given else None
