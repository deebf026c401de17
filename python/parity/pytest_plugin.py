"""Keeps the reports of `parity.check` from the tests that fail, and prints their paths."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from . import _check

_PROPERTY = "parity_report"
_FOLDERS = pytest.StashKey[list[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("parity").addoption(
        "--parity-reports",
        metavar="DIR",
        help="where the reports of failing tests are kept (default: parity-reports in the root folder)",
    )


def _root(config: pytest.Config) -> Path:
    chosen = config.getoption("parity_reports")
    return config.invocation_params.dir / chosen if chosen else config.rootpath / "parity-reports"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    made = item.stash[_FOLDERS] = []

    def new_folder() -> Path:
        root, name = _root(item.config), re.sub(r"[^\w.-]+", "-", item.name, flags=re.ASCII)[:100].rstrip("-")
        root.mkdir(parents=True, exist_ok=True)
        made.append(Path(tempfile.mkdtemp(prefix=f"{name}-", dir=root)))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_check, "new_report_folder", new_folder)
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    made = item.stash.get(_FOLDERS, [])
    if result.failed:
        # Properties reach the main process under pytest-xdist, and the JUnit file too.
        pages = [(_PROPERTY, str(page)) for folder in made if (page := folder / "report.html").exists()]
        result.user_properties.extend(pages)
        item.user_properties.extend(pages)
        made.clear()
    elif result.when == "teardown":
        # The test expected these breaches.
        for folder in made:
            shutil.rmtree(folder, ignore_errors=True)
    return result


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    failures = [*terminalreporter.getreports("failed"), *terminalreporter.getreports("error")]
    tests = {
        page: result.nodeid
        for result in failures
        for name, page in getattr(result, "user_properties", ())
        if name == _PROPERTY
    }
    if tests:
        terminalreporter.section("parity reports")
    for page, test in tests.items():
        terminalreporter.line(f"{test}: {page}")


def pytest_sessionfinish(session: pytest.Session) -> None:
    # Only the main process, since another worker may be about to use the folder. Only an empty one goes.
    if not hasattr(session.config, "workerinput") and not session.config.getoption("parity_reports"):
        with contextlib.suppress(OSError):
            _root(session.config).rmdir()
