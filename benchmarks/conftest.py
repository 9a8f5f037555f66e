"""The options of a run, and the `bench` fixture that runs a case and keeps its result."""

import gc
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.harness import contest, machine, page, tables, targets
from benchmarks.harness.results import Results, read

_RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    group = parser.getgroup("rlkernels benchmarks")
    group.addoption("--publish", action="store_true", help="update the tables and the chart of docs/benchmarks.md")
    group.addoption("--report-dir", type=Path, help="save the page, the chart and the results in this folder")
    group.addoption("--quick", action="store_true", help="tiny sizes, to see that everything runs and agrees")
    group.addoption("--threads", type=int, default=2, help="torch threads for every contender")


def pytest_configure(config):
    if config.getoption("--publish") and config.getoption("--quick"):
        raise pytest.UsageError("--quick measures nothing worth a --publish; use --report-dir")
    if config.getoption("--threads") < 1:
        raise pytest.UsageError("--threads must be at least 1")
    for folder in _folders(config):
        folder.mkdir(parents=True, exist_ok=True)
    config.stash[_RESULTS] = {}
    machine.prepare(config.getoption("--threads"))


def _folders(config):
    folders = config.getoption("--publish") and page.DOCS, config.getoption("--report-dir")
    return [folder for folder in folders if folder]


def pytest_collection_modifyitems(items):
    """The ops first, and ten times their size last: a run that is cut short then has the main figures."""
    late = ("test_reports", "test_avx2", "tenfold")
    items.sort(key=lambda item: [word in item.nodeid for word in reversed(late)])


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[_RESULTS]
    if not results:
        return
    terminalreporter.section("targets")
    for line in targets.plain_text(results):
        terminalreporter.line(line)
    for folder in _folders(config):
        if find_spec("matplotlib"):
            from benchmarks.harness import chart

            chart.draw(read(folder / page.DATA), folder / page.CHART)
        else:
            terminalreporter.line("The chart was not drawn: it needs matplotlib.")
        terminalreporter.line(f"Saved {folder / page.PAGE}")


@pytest.fixture(scope="session")
def quick(pytestconfig):
    return pytestconfig.getoption("--quick")


@pytest.fixture
def keep(pytestconfig, capsys):
    """`keep(key, result)` shows and saves a result at once, and then fails the test if a rival failed."""

    def keep(key, result):
        pytestconfig.stash[_RESULTS][key] = result
        for folder in _folders(pytestconfig):
            page.save(folder, {key: result})
        with capsys.disabled():
            print(f"\n{tables.plain_text(result)}")
        if failures := [f"{name} {row.note}" for name, row in result.figures.items() if row.failed]:
            pytest.fail("; ".join(failures), pytrace=False)

    return keep


@pytest.fixture
def bench(keep, quick):
    gc.collect()  # the last case's tensors may hang in a cycle
    return lambda key, case: keep(key, contest.run(case, quick=quick))
