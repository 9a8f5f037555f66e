"""The options of a run, and the `bench` fixture that runs a case and keeps its result."""

from pathlib import Path

import pytest

from benchmarks.harness import contest, machine, tables
from benchmarks.harness.results import Results

_RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    group = parser.getgroup("rlkernels benchmarks")
    group.addoption("--publish", action="store_true", help="update the tables and the chart of docs/benchmarks.md")
    group.addoption("--report-dir", type=Path, help="save the page, the chart and the results in this folder")
    group.addoption("--quick", action="store_true", help="tiny sizes, to see that everything runs and agrees")
    group.addoption("--threads", type=int, default=2, help="torch threads for every contender")


def pytest_configure(config):
    config.stash[_RESULTS] = {}
    machine.prepare(config.getoption("--threads"))


@pytest.fixture(scope="session")
def quick(pytestconfig):
    return pytestconfig.getoption("--quick")


@pytest.fixture
def keep(pytestconfig, capsys):
    """`keep(key, result)` shows and saves a result at once, and then fails the test if a rival failed."""

    def keep(key, result):
        pytestconfig.stash[_RESULTS][key] = result
        with capsys.disabled():
            print(f"\n{key.partition('/')[0]}: {tables.plain_text(result)}")
        if failures := [f"{name} {row.note}" for name, row in result.figures.items() if row.failed]:
            pytest.fail("; ".join(failures), pytrace=False)

    return keep


@pytest.fixture
def bench(keep, quick):
    return lambda key, case: keep(key, contest.run(case, quick=quick))
