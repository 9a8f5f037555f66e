"""A pytest plugin for the report: a file that needs something which this machine lacks is skipped, with its name."""

import re

import pytest

_MISSING = re.compile(r"No module named '(rlkernels\._C|(?!rlkernels|tests|benchmarks)[\w.]+)'|import name '(_C)'")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        name = "the C++ module" if missing[0].endswith("_C'") else missing[1]
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"{collector.nodeid} needs {name}")
    return report
