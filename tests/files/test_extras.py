"""A missing optional package gives one line that says how to get it.

The commands that need `plot` and `serving`, and an old TRL, are tested beside their other faults.
"""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

from rlkernels._files.extras import EXTRA_OF, require
from rlkernels.cli import main

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PACKAGES = [(extra, re.match(r"[\w-]+", line)[0]) for extra, lines in EXTRAS.items() for line in lines]


@pytest.mark.parametrize(("extra", "package"), PACKAGES)
def test_each_package_of_each_extra_is_named(monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError) as raised:
        require(package)
    remedy = f"It comes with the extra '{extra}': pip install '.[{extra}]' in a clone of rlkernels"
    assert (raised.value.name, str(raised.value)) == (package, f"{package} is not installed. {remedy}")


def test_every_extra_that_a_hint_names_exists():
    assert set(EXTRA_OF.values()) - {None} == set(EXTRAS)


def test_verl_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "verl", None)
    monkeypatch.delitem(sys.modules, "rlkernels.integrations.verl.plugin", raising=False)
    for action in (
        importlib.import_module("rlkernels.integrations.verl").use_fused_logprobs,
        lambda: importlib.import_module("rlkernels.integrations.verl.plugin"),
    ):
        with pytest.raises(ModuleNotFoundError, match=r"^verl is not installed\..* verl's own environment$"):
            action()


def test_a_users_file_that_imports_tinker_gets_the_hint(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "tinker", None)
    (tmp_path / "losses.py").write_text("import tinker")
    assert main(["audit", "--losses", str(tmp_path / "losses.py")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "tinker is not installed" in line and "pip install '.[tinker]'" in line
