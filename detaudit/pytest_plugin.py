"""Audits the tests that are marked `detaudit`. Until one runs, nothing else is imported."""

import functools
from collections.abc import Generator
from typing import Any

import pytest

_LINES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("detaudit", "determinism audits")
    group.addoption("--detaudit-runs", type=int, metavar="N", help="repeats for every test marked `detaudit`")
    group.addoption("--detaudit-off", action="store_true", help="run the marked tests once, with no audit")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "detaudit(**options): repeat the test, and fail if its torch results differ")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    marker, config = pyfuncitem.get_closest_marker("detaudit"), pyfuncitem.config
    if marker is None or config.getoption("--detaudit-off"):
        return (yield)
    test, options = pyfuncitem.obj, dict(marker.kwargs)
    if runs := config.getoption("--detaudit-runs"):
        options["runs"] = runs

    @functools.wraps(test)
    def audited(**fixtures: Any) -> None:
        __tracebackhide__ = True
        from detaudit.api import run
        from detaudit.report.terminal import as_text
        from detaudit.report.wording import verdict_line

        report = run(functools.partial(test, **fixtures), (), **{"name": pyfuncitem.name, **options})
        config.stash.setdefault(_LINES, []).append(f"{pyfuncitem.nodeid}  {verdict_line(report)}")
        if report.verdict.exit_status:
            pytest.fail(as_text(report), pytrace=False)

    pyfuncitem.obj = audited
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if lines := config.stash.get(_LINES, []):
        terminalreporter.section("detaudit")
        for line in lines:
            terminalreporter.line(line)
