"""What an install asks of an environment, and what it does where something is missing."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from rlkernels import backends
from tests.release.builds import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIRED = [Requirement(text) for text in PROJECT["dependencies"]]
OF_EXTRAS = [Requirement(text) for texts in PROJECT["optional-dependencies"].values() for text in texts]
NO_COMPILER = {"CXX": "an-absent-compiler"}


def test_nothing_is_capped_and_triton_is_left_to_torch():
    for requirement in (*REQUIRED, *OF_EXTRAS):
        assert {clause.operator for clause in requirement.specifier} <= {">="}, requirement
        assert "triton" not in requirement.name


def test_the_oldest_versions_that_are_tested_are_the_oldest_that_are_admitted():
    lines = (ROOT / "constraints-oldest.txt").read_text(encoding="utf-8").splitlines()
    tested = {line.removesuffix(".0") for line in lines if not line.startswith("#")}
    assert tested == {str(requirement).replace(">=", "==") for requirement in REQUIRED}


@pytest.fixture
def source(tmp_path):
    """The package, with one small source in place of the C++ module's."""
    shutil.copytree(ROOT / "rlkernels", tmp_path / "rlkernels", ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/module.cpp").write_text("#error a broken source\n")
    return tmp_path


def python(folder, *arguments, **settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RLKERNELS", "TRITON"))}
    environment = inherited | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""} | settings
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def build(folder, **settings):
    return python(folder, "setup.py", "build_ext", "--inplace", **settings)


def test_a_build_without_the_module_removes_an_earlier_one(source):
    earlier = source / f"rlkernels/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    earlier.touch()
    assert build(source, RLKERNELS_BUILD_CPP="0").returncode == 0 and not earlier.exists()


def test_without_a_compiler_the_module_is_left_out_and_the_user_is_told(source):
    built = build(source, **NO_COMPILER)
    assert built.returncode == 0 and "without its CPU kernels" in built.stderr and not list(source.rglob("*.so"))
    program = """
import sys
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]  # it finds the checkout's module
import torch, rlkernels as rk, rlkernels.cli
assert all(rk.dppo_mask(*torch.zeros(3, 5)).all() for _ in range(2))
sys.exit(rlkernels.cli.main(["audit"]))
"""
    used = python(source, "-W", "always::RuntimeWarning", "-c", program)
    assert used.returncode == 1 and "FAILED: there is no kernel to audit" in used.stdout
    for output in (used.stdout, used.stderr):
        assert output.count("No module named 'rlkernels._C'") == output.count("Install g++") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "a broken source"),
        (NO_COMPILER | {"RLKERNELS_BUILD_CPP": "1"}, "an-absent-compiler"),
        ({"RLKERNELS_BUILD_CPP": "no"}, "RLKERNELS_BUILD_CPP must be 0 or 1"),
    ],
)
def test_a_broken_build_fails(source, settings, message):
    built = build(source, **settings)
    assert built.returncode != 0 and message in built.stderr


def test_the_module_can_be_declined(source):
    assert build(source, RLKERNELS_BUILD_CPP="0").returncode == 0


@pytest.fixture
def with_triton(monkeypatch):
    def forget():
        backends.load.cache_clear()
        backends._default.cache_clear()

    forget()
    yield lambda module: monkeypatch.setitem(sys.modules, "triton", module)
    forget()


@pytest.mark.parametrize(
    ("triton", "cause"),
    [(SimpleNamespace(__version__="3.4.0+git1a2b"), r"need Triton 3\.6 or later, and this is 3\.4"), (None, "triton")],
)
def test_an_old_or_absent_triton_warns_once_for_all_gpus(with_triton, triton, cause):
    with_triton(triton)
    tensors = [
        SimpleNamespace(is_cpu=False, dtype=torch.float32, device=torch.device("cuda", index)) for index in (0, 0, 1)
    ]
    with pytest.warns(RuntimeWarning, match=f"{cause}.*Install torch 2.11 or later") as warnings:
        assert {backends.select(None, tensor) for tensor in tensors} == {backends.load("reference")}
    assert len(warnings) == 1
    with pytest.raises(ImportError, match=cause):
        backends.select("triton", tensors[0])


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0+rocm7.2", "4.0.0"])
def test_a_later_triton_is_accepted(with_triton, version):
    with_triton(SimpleNamespace(__version__=version))
    assert backends._check_triton() is None
