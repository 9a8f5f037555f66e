"""Compares each block that cannot be run with the thing that it shows. A check runs where its block stands."""

import inspect
import json
import re
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

import rlkernels as rk
from tests.docs.pages import ROOT


def signatures(text):
    """A signature that ends in `...` shows only the first parameters."""
    for name, parameters in re.findall(r"^(\w+)(\(.*?\))(?=$| ->)", text, re.MULTILINE | re.DOTALL):
        namespace = dict(vars(rk))
        exec(f"def shown{parameters.replace('...', '')}: pass", namespace)
        shown = inspect.signature(namespace["shown"]).parameters.values()
        actual = list(inspect.signature(getattr(rk, name)).parameters.values())
        if parameters.endswith("...)"):
            del actual[len(shown) :]
        assert [(p.name, p.kind, p.default) for p in shown] == [(p.name, p.kind, p.default) for p in actual]
    for name, fields in re.findall(r"-> (\w+)\((.*)\)", text):
        assert getattr(rk, name)._fields == tuple(fields.split(", "))


def run_folder(text):
    """The page has just recorded rank 0."""
    rk.RunRecorder("run", rank=1).finish_update(1)
    for line in text.splitlines():
        name, content = line.split(maxsplit=1)
        assert Path("run", name).exists()
        assert not content.startswith("{") or json.loads(content) == json.loads(Path("run", name).read_text())


def calibration_file(text):
    from rlkernels.serving import ConformalCalibrator

    shown, written = json.loads(text), json.loads(Path("my-model/calibration.json").read_text())
    assert _shape(shown) == _shape(written)
    assert ConformalCalibrator.from_dict(shown).to_dict() == shown


def canary_file(text):
    assert _shape(json.loads(text)) == _shape(json.loads(Path("my-model/canary.json").read_text()))


def endpoint_requirements(text):
    """pip must be able to meet rlkernels' own requirements beside these pins."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    shown = {requirement.name: requirement for requirement in map(Requirement, text.splitlines())}
    assert set(shown) == {"torch", "torchvision", "torchaudio", "rlkernels"}
    assert shown["rlkernels"].extras <= set(project["optional-dependencies"])
    [needed] = (found for found in map(Requirement, project["dependencies"]) if found.name == "torch")
    [pin] = shown["torch"].specifier
    assert pin.version in needed.specifier


def _shape(value):
    if isinstance(value, dict):
        return {key: _shape(item) for key, item in value.items()}
    return [_shape(item) for item in value] if isinstance(value, list) else type(value)


def claims_answer(text):
    parse = runpy.run_path(str(ROOT / "examples" / "claims_grpo" / "answers.py"))["parse"]
    assert str(parse(text)) == text.strip()


def verl_keys(text):
    """Each key is one of verl's. What the overrides do is tested with the integration."""
    from tests.integrations.verl.inputs import trainer_config

    trainer_config([override for override in text.split() if not override.startswith("+")])  # + adds a key


def tree_picture(text):
    row, positions = (re.search(f"{label} +(.*)", text)[1].split() for label in ("the row", "positions"))
    ids = torch.tensor([list(sequence) for sequence in (b"abcd", b"abe ", b"af  ")])
    tree = rk.prefix_tree(ids, ids != ord(" "))
    assert (row, positions) == (list(map(chr, tree.token_ids)), list(map(str, tree.positions.tolist())))


def walk_picture(text):
    from rlkernels.models.plan import Forest, plan_rows

    sequences = ["aaaaaabbb", "aaaaaacccc", "aaaaaad"]
    forest = Forest(np.arange(3), np.array([9, 10, 7]), np.array([0, 6, 6]), np.ones(3, bool))
    calls = plan_rows(forest, int(re.search(r"max_tokens = (\d+)", text)[1]), call_cost=1, may_hold=True)
    rows = ["".join(sequences[sequence][start:end] for sequence, start, end in call.spans) for call in calls]
    assert [" ".join(row) for row in rows] == re.findall(r"call \d  ((?:\w )*\w)", text)


# By the page, and the heading that the block stands under.
CHECKS = {
    ("diagnostics.md", "Format, version 1"): run_folder,
    ("serving.md", "Calibration"): calibration_file,
    ("serving.md", "Canary"): canary_file,
    ("serving.md", "Hugging Face Inference Endpoints"): endpoint_requirements,
    ("training-example.md", "The environment"): claims_answer,
    ("tree.md", "Prefix trees"): tree_picture,
    ("tree.md", "The walk"): walk_picture,
    ("verl.md", "verl"): verl_keys,
    ("verl.md", "Anchor DPPO on the sampler"): verl_keys,
    ("verl.md", "Advantages from a critic"): verl_keys,
}


def check(block):
    if block.language == "text" and re.match(r"\w+\(.*?\)($| ->)", block.text, re.MULTILINE | re.DOTALL):
        signatures(block.text)
    elif found := CHECKS.get((block.page.name, block.headings[-1])):
        found(block.text)
    else:
        pytest.fail(f"{block}: no test covers this block. Mark it python or sh, or add a check to tests/docs/checks.py")
