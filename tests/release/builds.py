"""Builds and tests a copy of the checkout, for the `check_*.py` files, which pytest runs only when they are named."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd, env=(), capture=False):
    """Nothing of the checkout's is on the command's path."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "RLKERNELS"))}
    stdout = subprocess.PIPE if capture else None
    return subprocess.run(command, cwd=cwd, env=inherited | dict(env), stdout=stdout, text=True, check=True).stdout


def require_tools(*tools, packages):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.fail(f"needs {', '.join(missing)}; on Debian: apt-get install {packages}", pytrace=False)


def copy_checkout(target):
    """The files that a commit of the working tree would hold."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT, capture=True)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    return target


def build_copy(target, *options, **compiler_settings):
    """A copy with the C++ module built in place. Returns the module's file."""
    copy_checkout(target)
    settings = {"RLKERNELS_BUILD_CPP": "1", **compiler_settings}
    run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", *options, cwd=target, env=settings)
    (module,) = target.glob("rlkernels/_C*.so")
    return module


def audit(*rlkernels, cwd, env=(), batches=()):
    """The report of an audit that passed on the C++ backend."""
    report = json.loads(run(*rlkernels, "audit", "--json", *batches, cwd=cwd, env=env, capture=True))
    compiled = [target for target in report["targets"] if target["backend"] == "cpu"]
    assert report["passed"] and compiled, report
    assert all(target["ops"][op]["values_compared"] for target in compiled for op in report["ops"]), report
    print(
        f"\ntorch {report['torch']}: every op keeps its promise on", *(target["instruction_set"] for target in compiled)
    )
    return report


def run_cpp_tests(copy, env=()):
    """Every test of the ops that runs on each instruction set, and the tests of bad input, threads and forks."""
    env = {"PYTHONPATH": str(copy), "OMP_NUM_THREADS": "1", **dict(env)}
    # Inductor and the float64 oracles of whole vocabularies take minutes, and reach no more of the module.
    folders = ("objectives", "backends", "ops/tokens", "ops/head", "ops/tree", "audit")
    files = [path for folder in folders for path in sorted(copy.glob(f"tests/{folder}/test_*.py"))]
    files = [path for path in files if not re.search("compil|accuracy", path.name)]
    files.append(copy / "tests/release/test_concurrency.py")
    chosen = "(cpu-avx or cpu-baseline or test_bad_input or test_native_checks or test_concurrency) and not triton"
    # With the default capture a sanitizer's report would die with the process.
    options = ("-q", "--capture=sys", "--numprocesses=2", "-k", chosen)
    run(sys.executable, "-m", "pytest", *options, *files, cwd=copy, env=env)
