"""Sorts paths by where they lie: in the system, in detaudit's own folders, or in a library's cache."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from detaudit.disk.paths import is_within

SHARED_MEMORY = "/dev/shm"
_SYSTEM = ("/dev", "/proc", "/sys")
# Each variable names a folder, and is given here with the subfolder of that which is a cache.
_CACHE_VARIABLES = {
    "HF_HOME": "",
    "HF_HUB_CACHE": "",
    "HF_DATASETS_CACHE": "",
    "TORCH_HOME": "hub",
    "TORCH_EXTENSIONS_DIR": "",
    "TORCHINDUCTOR_CACHE_DIR": "",
    "TRITON_CACHE_DIR": "",
    "CUDA_CACHE_PATH": "",
    "MPLCONFIGDIR": "",
    "NUMBA_CACHE_DIR": "",
    "PYTHONPYCACHEPREFIX": "",
}
_IN_HOME = ("~/.triton", "~/.nv", "~/.cupy", "~/.ray")
_IN_CACHE_HOME = (
    "huggingface",
    "torch",
    "torch_extensions",
    "triton",
    "matplotlib",
    "fontconfig",
    "pip",
    "uv",
    "wandb",
)
# These caches are known by their names, wherever a library is told to put them. Ray's folders hold the sockets,
# packages and logs of its own servers.
_BY_NAME = re.compile(
    r"^.*?/(torchinductor_[^/]*|(models|datasets|spaces)--[^/]+|ray/session_(latest|[-_0-9]+))(?=/|$)"
)


def is_followed(path: str, own: Sequence[str]) -> bool:
    """Return whether changes to the path matter: it is neither the system's nor in one of the `own` folders."""
    if not os.path.isabs(path) or any(is_within(path, folder) for folder in own):
        return False
    return is_within(path, SHARED_MEMORY) or not any(is_within(path, folder) for folder in _SYSTEM)


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"{path}/"


def known_caches(environment: Mapping[str, str]) -> Iterator[str]:
    for name, part in _CACHE_VARIABLES.items():
        if folder := environment.get(name):
            yield _real(os.path.join(folder, part))
    yield from map(_real, _IN_HOME)
    for home in cache_homes(environment):
        yield from (_real(os.path.join(home, library)) for library in _IN_CACHE_HOME)


def cache_homes(environment: Mapping[str, str]) -> list[str]:
    """Return the folders in which any library may make a cache, and a user's program too."""
    return [_real(folder) for folder in (environment.get("XDG_CACHE_HOME"), "~/.cache") if folder]


def cache_around(path: str, caches: Sequence[str], working_folder: str) -> str:
    """Return the cache that `path` lies in, or an empty string."""
    named = _BY_NAME.match(path)
    for folder in (*caches, named[0]) if named else caches:
        # A project may itself lie in a cache.
        is_project = is_within(working_folder, folder) and is_within(path, working_folder)
        if is_within(path, folder) and not is_project:
            return folder
    return ""


@functools.cache
def _real(folder: str) -> str:
    return os.path.realpath(os.path.expanduser(folder))
