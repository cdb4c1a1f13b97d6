"""Tells whether a file belongs to an installed library. This is the only place that decides it.

This runs inside the hooks that follow a program's files, so it uses `posix`, whose functions are never wrapped.
"""

import base64
import csv
import functools
import hashlib
import json
import os
import posix
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from detaudit.disk.paths import without_links

# Debian and conda put libraries here without always listing their files.
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_SHA256 = "sha256="
# A RECORD file has the digest as 43 characters of base64, without padding.
_SHA256_LENGTH = len(_SHA256) + 43


def is_in_package_folder(path: str) -> bool:
    return any(folder in path for folder in _PACKAGE_FOLDERS)


@functools.cache
def is_installed(file: str) -> bool:
    """Return whether the file is in a folder for packages, or is listed by an installer's metadata above it."""
    if is_in_package_folder(file):
        return True
    paths = {os.path.abspath(file), without_links(file)}
    paths.discard("")
    return any(is_in_package_folder(path) or _is_listed(path) for path in paths)


def _is_listed(path: str) -> bool:
    """Search the folders above the file for metadata that lists it. `sys.path` is no guide, as it may change."""
    for metadata in _metadata_above(path):
        digest = _installed_files(metadata).get(path)
        if digest is not None and _has_content(path, digest):
            return True
    return False


def _metadata_above(path: str) -> Iterator[str]:
    """Yield the metadata in each folder above the path, the nearest first."""
    folder = path
    while folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
        try:
            names = _metadata_in(folder, posix.stat(folder).st_mtime_ns)
        except (OSError, ValueError):
            continue
        yield from names


@functools.lru_cache(maxsize=1024)
def _metadata_in(folder: str, changed_at: int) -> tuple[str, ...]:
    """List a folder's metadata. `changed_at` only keys the cache, since a program may install a library itself."""
    names = posix.listdir(folder)
    return tuple(os.path.join(folder, name) for name in names if name.endswith((".dist-info", ".egg-info")))


@functools.cache
def _installed_files(metadata: str) -> dict[str, str]:
    """Map each file that an installation wrote to its digest, or to "" where the metadata gives none."""
    folder = os.path.dirname(metadata)
    if metadata.endswith(".egg-info"):
        # A project's own egg-info, from a build or an editable install, has no such list.
        names = _text(os.path.join(metadata, "installed-files.txt")).splitlines()
        return {os.path.normpath(os.path.join(metadata, name)): "" for name in names}
    # A project that was installed over its own source is still the user's code.
    if _source_of(metadata) == without_links(folder):
        return {}
    lines = _text(os.path.join(metadata, "RECORD")).splitlines()
    try:
        rows = [row for row in csv.reader(lines) if len(row) > 1]
    except csv.Error:
        return {}
    return {os.path.join(folder, name): digest for name, digest, *_ in rows}


def _source_of(metadata: str) -> str | None:
    """Return the folder that a distribution was installed from, if it was a local one."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        origin = json.loads(_text(os.path.join(metadata, "direct_url.json")))
        url = urlsplit(origin["url"])
        if url.scheme == "file":
            return without_links(unquote(url.path)) or None
    return None


def _has_content(path: str, digest: str) -> bool:
    """Check a file against its digest: `pip --target` lists a name even where it left the user's file in place."""
    can_be_checked = digest.startswith(_SHA256) and len(digest) == _SHA256_LENGTH and path.endswith(".py")
    if not can_be_checked:
        return True
    found = base64.urlsafe_b64encode(hashlib.sha256(_content(path)).digest())
    return digest == _SHA256 + found.decode().rstrip("=")


def _text(path: str) -> str:
    return os.fsdecode(_content(path))


def _content(path: str) -> bytes:
    """Return the file's bytes, or none if it cannot be read."""
    with suppress(OSError):
        descriptor = posix.open(path, os.O_RDONLY)
        try:
            return posix.read(descriptor, posix.fstat(descriptor).st_size)
        finally:
            posix.close(descriptor)
    return b""
