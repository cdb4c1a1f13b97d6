"""Sorts paths by where they lie: in the system, in detaudit's own folders, or in a library's cache."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from detaudit.disk.paths import is_within, is_within_any

SHARED_MEMORY = "/dev/shm"
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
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
_CACHES_IN_HOME = ("~/.triton", "~/.nv", "~/.cupy", "~/.ray")
_CACHES_IN_CACHE_HOME = (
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
_CACHE_BY_NAME = re.compile(
    r"^.*?/(torchinductor_[^/]*|(models|datasets|spaces)--[^/]+|ray/session_(latest|[-_0-9]+))(?=/|$)"
)


def is_followed(path: str, own_folders: Sequence[str]) -> bool:
    """Return whether changes to the path matter: it is neither the system's nor in one of detaudit's own folders."""
    if not os.path.isabs(path) or is_within_any(path, own_folders):
        return False
    return is_within(path, SHARED_MEMORY) or not is_within_any(path, _SYSTEM_FOLDERS)


def is_shared_memory(path: str) -> bool:
    """Return whether the path lies directly in /dev/shm. Users keep their own files in folders below that."""
    return os.path.dirname(path) == SHARED_MEMORY


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"{path}/"


def known_caches(environment: Mapping[str, str]) -> list[str]:
    """Return the folders in which well-known libraries keep their caches, in a process with this environment."""
    caches = []
    for variable, subfolder in _CACHE_VARIABLES.items():
        if folder := environment.get(variable):
            caches.append(os.path.join(folder, subfolder))
    caches += _CACHES_IN_HOME
    for home in cache_homes(environment):
        caches += [os.path.join(home, library) for library in _CACHES_IN_CACHE_HOME]
    return [_real_path(cache) for cache in caches]


def cache_homes(environment: Mapping[str, str]) -> list[str]:
    """Return the folders in which any library may make a cache, and a user's program too."""
    homes = (environment.get("XDG_CACHE_HOME"), "~/.cache")
    return [_real_path(home) for home in homes if home]


def cache_around(path: str, caches: Sequence[str], working_folder: str) -> str:
    """Return the cache that `path` lies in, or an empty string."""
    if named_cache := _CACHE_BY_NAME.match(path):
        caches = [*caches, named_cache[0]]
    if not is_within_any(path, caches):
        return ""
    for cache in caches:
        # A project may itself lie in a cache.
        is_in_project = is_within(working_folder, cache) and is_within(path, working_folder)
        if is_within(path, cache) and not is_in_project:
            return cache
    return ""


@functools.cache
def _real_path(folder: str) -> str:
    return os.path.realpath(os.path.expanduser(folder))
