"""Makes paths relative to the root of the repository, as a code host expects them."""

import os
from pathlib import Path


def repository_root() -> Path:
    """Return the git work tree around the working folder, or else GitHub's workspace, or else the working folder."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.exists(folder / ".git"):
            return folder
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or here).resolve()
    if here.is_relative_to(workspace):
        return workspace
    return here


def in_repository(file: str, root: Path) -> str | None:
    """Return the path relative to `root`, with forward slashes, or None if it lies outside."""
    if "\0" in file:
        return None
    # The real path is tried first, since GitHub shows no annotation on a symbolic link.
    for resolve in (os.path.realpath, os.path.abspath):
        try:
            return Path(resolve(file)).relative_to(root).as_posix()
        except ValueError:
            continue
    return None
