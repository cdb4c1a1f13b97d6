"""Sorts paths into those that are not followed, those in libraries' caches, and the user's."""

import fcntl
import os
import sys
from types import FrameType

from detaudit.record.disk.ledger import Settings
from detaudit.record.frames import Frames, is_own, is_stdlib

_SYSTEM = ("/dev", "/proc", "/sys")
_CACHE_VARIABLES = (
    "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR", "MPLCONFIGDIR", "NUMBA_CACHE_DIR",
)  # fmt: skip
_KNOWN_CACHES = ("huggingface", "torch", "torch_extensions", "triton", "matplotlib")
# Modules that open the path that their caller names.
_GO_BETWEENS = ("torch.serialization", "torch.jit", "torch.package", "numpy", "safetensors", "pandas", "joblib", "PIL")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def resolve(path: object, dir_fd: int | None = None, *, follow: bool) -> str:
    """The path with no links in it, or none but its last part. Empty for what the call itself will refuse."""
    try:
        if isinstance(path, int):
            return os.readlink(f"/proc/self/fd/{path}")
        name = os.fsdecode(path)  # type: ignore[arg-type]
        if name and dir_fd is not None:
            name = os.path.join(_folder_of(dir_fd), name)
        folder, last = os.path.split(name.rstrip(os.sep))
        if follow or last in ("", os.curdir, os.pardir):
            return name and os.path.realpath(name)
        return os.path.join(os.path.realpath(folder), last)
    except (TypeError, ValueError, OSError):
        return ""


def _folder_of(descriptor: int) -> str:
    if command := getattr(fcntl, "F_GETPATH", None):  # macOS has no /proc
        return os.fsdecode(fcntl.fcntl(descriptor, command, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


class PathKinds:
    def __init__(self, settings: Settings) -> None:
        self._skipped = (*_SYSTEM, *settings.own)
        self._working = settings.working_folder
        self._frames = Frames(tuple(settings.user_paths))
        self._real: dict[str, str] = {}

    def is_followed(self, path: str) -> bool:
        if not path.startswith(os.sep) or "__pycache__" in path.split(os.sep):
            return False
        if is_within(self._working, "/dev/shm") and is_within(path, self._working):
            return not any(is_within(path, folder) for folder in self._skipped[len(_SYSTEM) :])
        return not any(is_within(path, folder) for folder in self._skipped)

    def cache_of(self, path: str) -> tuple[str, bool]:
        """The cache folder in which a library is now writing `path`, and whether only libraries use that folder."""
        folder, known = self._cache_around(path)
        # A project may itself lie under ~/.cache.
        in_project = is_within(self._working, folder) and is_within(path, self._working)
        return ("", False) if not folder or in_project or self._named_by_user() else (folder, known)

    def _cache_around(self, path: str) -> tuple[str, bool]:
        # Read each time, since programs set these themselves.
        for name in (*filter(None, map(os.environ.get, _CACHE_VARIABLES)), "~/.triton"):
            if is_within(path, folder := self._resolved(name)):
                return folder, True
        head, found, tail = path.partition(f"{os.sep}torchinductor_")
        if found:
            return head + found + tail.partition(os.sep)[0], True
        for name in filter(None, (os.environ.get("XDG_CACHE_HOME"), "~/.cache")):
            if is_within(path, folder := self._resolved(name)):
                library = path[len(folder) + 1 :].partition(os.sep)[0]
                return os.path.join(folder, library).rstrip(os.sep), library in _KNOWN_CACHES
        return "", False

    def _resolved(self, name: str) -> str:
        if name not in self._real:
            self._real[name] = os.path.realpath(os.path.expanduser(name))
        return self._real[name]

    def _named_by_user(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            file, module = frame.f_code.co_filename, f"{frame.f_globals.get('__name__')}."
            if not (is_own(file) or is_stdlib(file) or any(module.startswith(f"{name}.") for name in _GO_BETWEENS)):
                return module == "__main__." or self._frames.is_user(file)
            frame = frame.f_back
        return False
