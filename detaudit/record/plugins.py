"""Defines what a plugin of the recorder is, and runs a table of them.

A plugin records one subject. It is built on a host, which has the parts that all subjects share. The host is the
`Process` for a plugin that needs no torch, and the `Core` for one that does. Each has one table of plugins: see
`process/process.py` and `recorder.py`.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from detaudit.trace.notes import End
from detaudit.trace.plan import Plan

if TYPE_CHECKING:
    from detaudit.record.core import Core
    from detaudit.record.process.process import Process

_Host = TypeVar("_Host")
_Wanted = TypeVar("_Wanted")


class Plugin(Generic[_Host]):
    """One subject of the recorder. A subclass overrides the methods that it has a use for."""

    def __init__(self, host: _Host) -> None:
        self.host = host

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        """Return whether the plugin takes part in the runs of this plan. If not, it is never built."""
        return True

    def install(self, undo: ExitStack) -> None:
        """Put the hooks in. Closing `undo` must take them out again."""

    def forked(self) -> None:
        """In a forked child, forget what belongs to the parent."""

    def write_notes(self, end: End) -> None:
        """Say what the program did, before the recorder's own last work can add to it."""

    def finish(self, end: End) -> End:
        """Write what is left to write, and return the trace's last note with the plugin's facts added."""
        return end


ProcessPlugin: TypeAlias = Plugin["Process"]
CorePlugin: TypeAlias = Plugin["Core"]


class Plugins(Generic[_Host]):
    """The plugins of a table that a plan needs. Each method calls them in the order of the table."""

    def __init__(self, table: Iterable[type[Plugin[_Host]]], host: _Host, plan: Plan) -> None:
        # All are built before any is installed, so each can look at the process as it was without hooks.
        self._plugins: list[Plugin[Any]] = [kind(host) for kind in table if kind.is_needed(plan)]

    def add(self, plugin: Plugin[Any]) -> None:
        """Put a plugin that is already installed after all others."""
        self._plugins.append(plugin)

    def find(self, kind: type[_Wanted]) -> _Wanted | None:
        """Return the plugin of this class, or None if the plan does not need it."""
        return next((plugin for plugin in self._plugins if isinstance(plugin, kind)), None)

    def install(self, undo: ExitStack) -> None:
        for plugin in self._plugins:
            plugin.install(undo)

    def forked(self) -> None:
        for plugin in self._plugins:
            plugin.forked()

    def write_notes(self, end: End) -> None:
        for plugin in self._plugins:
            plugin.write_notes(end)

    def finish(self, end: End) -> End:
        for plugin in self._plugins:
            end = plugin.finish(end)
        return end
