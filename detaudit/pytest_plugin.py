"""A pytest plugin that audits the tests marked `detaudit`.

Every pytest run in the environment loads this file. So it uses only what pytest 6.2 and pluggy 0.12 have, and imports
the rest of detaudit only when a marked test runs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import unittest
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from detaudit.report.public import Report

# The summary lines of a test are kept in this attribute, first on the test and then on its report.
_LINES = "detaudit_lines"


class _Summary:
    """Prints a section with the verdict of each audited test.

    The lines are taken from the tests' reports, since under xdist only those reach the process that prints.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._lines += getattr(report, _LINES, ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("detaudit")
        for line in self._lines:
            terminalreporter.line(line)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("detaudit", "determinism audits")
    group.addoption("--detaudit-runs", type=int, metavar="N", help="repeats for every test marked `detaudit`")
    group.addoption("--detaudit-off", action="store_true", help="run the marked tests once, with no audit")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "detaudit(**options): repeat the test, and fail if its torch results differ")
    config.pluginmanager.register(_Summary(), "detaudit-summary")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if lines := vars(item).pop(_LINES, None):
        setattr(outcome.get_result(), _LINES, lines)


@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Iterator[None]:
    with _audited(pyfuncitem):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    """Audit the methods of a unittest.TestCase, which never reach `pytest_pyfunc_call`."""
    if isinstance(item, pytest.Function) and issubclass(item.cls or object, unittest.TestCase):
        with _audited(item):
            yield
    else:
        yield


@contextlib.contextmanager
def _audited(item: pytest.Function) -> Iterator[None]:
    """Replace a marked test's function, for the length of the block, with one that audits it."""
    marker = item.get_closest_marker("detaudit")
    if marker is None or item.config.getoption("--detaudit-off"):
        yield
        return
    test = item.obj
    if inspect.iscoroutinefunction(test):
        pytest.fail("detaudit cannot repeat an async test; call `detaudit.assert_identical` inside it", pytrace=False)
    options = {"name": item.name, **marker.kwargs}
    if runs := item.config.getoption("--detaudit-runs"):
        options["runs"] = runs

    @functools.wraps(test)
    def audited(**fixtures: Any) -> None:
        __tracebackhide__ = True
        from detaudit.api import run

        # Each run gets a MonkeyPatch of its own, and pytest's could not be taken to a new interpreter.
        if "monkeypatch" in fixtures:
            fixtures["monkeypatch"] = None
        one_run = functools.partial(_run_once, test, fixtures, _files_in_tmp_path(fixtures))
        report = run(one_run, (), **options)
        setattr(item, _LINES, _summary_lines(item.nodeid, report))
        if not report.verdict.is_pass:
            pytest.fail(str(report), pytrace=False)

    item.obj = audited
    try:
        yield
    finally:
        item.obj = test


def _summary_lines(test_id: str, report: Report) -> list[str]:
    """Return a test's verdict. A pass also gets its caveats, which a failure has in its own message."""
    from detaudit.report.phrases import count, visible
    from detaudit.report.wording import verdict_line

    lines = [f"{test_id}  {verdict_line(report)} ({count(report.coverage.results, 'result')} compared)"]
    if report.verdict.is_pass:
        lines += [f"  remark: {remark}" for remark in report.remarks]
        lines += [f"  not compared: {text}" for text in report.coverage.not_compared]
    return [visible(line) for line in lines]


def _files_in_tmp_path(fixtures: dict[str, Any]) -> frozenset[Path]:
    if folder := fixtures.get("tmp_path"):
        return frozenset(folder.rglob("*"))
    return frozenset()


def _run_once(test: Callable[..., object], fixtures: dict[str, Any], kept_files: frozenset[Path]) -> object:
    """Run the test once. `tmp_path` is first cleared of all but `kept_files`, and the run's patches are undone."""
    __tracebackhide__ = True
    # In reverse order, a folder comes after its contents.
    for path in sorted(_files_in_tmp_path(fixtures) - kept_files, reverse=True):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()
    arguments = dict(fixtures)
    with pytest.MonkeyPatch.context() as patches:
        if "monkeypatch" in arguments:
            arguments["monkeypatch"] = patches
        return test(**arguments)
