"""The options of a run, and the `bench` fixture, which runs a file's cases and saves their results.

Each case is a group of pytest-benchmark, and each turn of a contender a benchmark in it, so that plugin's options work
too: `--benchmark-min-rounds` (3 here) and `--benchmark-max-time` (0.5 s) set the number of calls, `--benchmark-json`
saves the time of every call with the peak memory under `extra_info`, `--benchmark-autosave` and `--benchmark-compare`
set two runs side by side, and `--benchmark-histogram` draws box plots.

A case is saved as it ends, with its machine, and replaces only its own earlier result. A run fails if a rival disagrees
with us or raises, or if a contender's median beats the fastest call of a floor. A rival that is not installed, needs a
GPU or would not fit in memory has that reason in its cell.
"""

from pathlib import Path

import pytest

from benchmarks.harness import contest, machine, page, results

_RESULTS = pytest.StashKey[results.Results]()
_DEFAULTS = {"min-rounds": 3, "max-time": 0.5, "columns": ["median", "iqr", "min", "max", "rounds"]}


def pytest_addoption(parser):
    group = parser.getgroup("rlkernels benchmarks")
    group.addoption("--publish", action="store_true", help="update docs/benchmarks.md and the README's table")
    group.addoption("--report-dir", type=Path, help="save the results and their page in this folder instead")
    group.addoption("--quick", action="store_true", help="tiny sizes, to see that everything runs and agrees")
    group.addoption("--large", action="store_true", help="also run the cases that are marked large")
    group.addoption("--threads", type=int, default=2, help="torch threads for every contender")


def pytest_configure(config):
    options = config.option
    for name, default in _DEFAULTS.items():
        if not any(str(word).startswith(f"--benchmark-{name}") for word in config.invocation_params.args):
            setattr(options, f"benchmark_{name}".replace("-", "_"), default)
    if options.publish and (options.quick or options.report_dir):
        raise pytest.UsageError("--publish goes with neither --quick nor --report-dir")
    if options.threads < 1 or options.benchmark_min_rounds < 3:
        raise pytest.UsageError("--threads must be at least 1, and --benchmark-min-rounds at least 3")
    if options.benchmark_disable or getattr(options, "numprocesses", None):
        raise pytest.UsageError("rivals are timed in one process; to see that they run and agree, use --quick")
    machine.prepare(options.threads)
    config.stash[_RESULTS] = results.Results(options.quick)
    options.report_dir = page.DOCS if options.publish else options.report_dir
    if options.report_dir and not results.can_join(options.report_dir, config.stash[_RESULTS]):
        raise pytest.UsageError(f"{options.report_dir / results.FILE} is of runs at another size; delete it first")


def pytest_collection_modifyitems(config, items):
    if not config.option.large:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("large")])
        items[:] = [item for item in items if not item.get_closest_marker("large")]


def pytest_terminal_summary(terminalreporter, config):
    measured = config.stash[_RESULTS]
    if measured.files and config.option.report_dir:
        terminalreporter.line(f"Wrote {page.write(config.option.report_dir)}")


class Bench:
    def __init__(self, benchmark, config, file):
        self._benchmark, self._config, self._file = benchmark, config, file

    def __call__(self, label, case):
        """Saves the result before it fails the test, so that the page shows what went wrong."""
        options = self._config.option
        seconds = 0 if options.quick else float(options.benchmark_max_time)
        result = contest.run(self._benchmark, label, case, options.benchmark_min_rounds, seconds)
        self._save(label, result)
        problems = [f"{name} {row.note}" for name, row in result.figures.items() if row.failed]
        problems += [f"{name} was beaten" for name in result.figures if result.is_beaten(name) and not options.quick]
        if problems:
            pytest.fail("; ".join(problems), pytrace=False)

    def skip(self, label, reason):
        """Skips the test, and gives the reason on the page."""
        self._save(label, results.Result(note=reason))
        pytest.skip(reason)

    def skip_emulated(self, label, dtype):
        """For a case whose time goes to matrix products in the dtype of that name."""
        if dtype == "bfloat16" and not (self._config.option.quick or machine.has_bfloat16_products()):
            self.skip(label, "this CPU has no bfloat16 products")

    def _save(self, label, result):
        measured = self._config.stash[_RESULTS]
        result.machine = machine.describe()
        measured.files.setdefault(self._file, {})[label] = result
        if self._config.option.report_dir:
            results.save(self._config.option.report_dir, measured)


@pytest.fixture
def bench(benchmark, request):
    return Bench(benchmark, request.config, request.path.stem)


@pytest.fixture(scope="session")
def quick(pytestconfig):
    return pytestconfig.option.quick
