"""Paths as a code host wants them: relative to the root of the repository."""

import os
from pathlib import Path


def repository_root() -> Path:
    """The git work tree around the working folder; else GitHub's workspace; else the working folder."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.exists(folder / ".git"):
            return folder
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or here).resolve()
    return workspace if here.is_relative_to(workspace) else here


def in_repository(file: str, root: Path) -> str | None:
    """A report's path relative to `root`, with forward slashes. None if it lies outside."""
    if "\0" in file:
        return None
    for resolve in (os.path.realpath, os.path.abspath):  # GitHub shows nothing at a link
        try:
            return Path(resolve(file)).relative_to(root).as_posix()
        except ValueError:
            continue
    return None
