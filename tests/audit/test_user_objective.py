"""`rlkernels audit --objective`."""

import json

import pytest

from rlkernels import cli
from rlkernels.audit import replay
from rlkernels.audit.targets import find_targets
from rlkernels.backends.reference import custom
from rlkernels.objectives import operators

SOURCE = """
import torch
import rlkernels as rk

@rk.custom_objective
def distil(token, weight=0.5):
    return weight * (token.logprob - token.inputs["teacher"]).abs().sqrt() - token.advantage * token.ratio

@rk.custom_objective
def bare(token, weight):
    return weight * token.ratio.cos()

@rk.custom_objective
def weighted(token):
    with torch.no_grad():
        weight = token.ratio.clone()
    kept = token.inputs["keep"] & ~token.inputs["drop"]
    return torch.where(token.inputs["keep"], -weight * token.logprob, 0.1 * kept.float() * token.log_ratio.clamp(min=0))

from rlkernels import GMPO, IPO
tuned, broken = distil(0.1), bare(1.0)

def plain(token):
    return token.ratio
"""


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    targets = [target for target in find_targets()[0] if not target.interpreted]
    monkeypatch.setattr(replay, "find_targets", lambda: (targets, {}))
    monkeypatch.setattr(replay, "speedup", lambda target: 1.0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)
    return lambda place: (cli.main(["audit", "--json", "--objective", place]), *capsys.readouterr())


@pytest.mark.parametrize("name", ["distil", "tuned", "weighted", "GMPO", "IPO"])
def test_it_passes(audit, name):
    status, output, _ = audit(f"mine.py:{name}")
    report = json.loads(output)
    assert (status, report["ops"]) == (0, ["policy_loss", name])
    assert all(target["values_compared"] > 100_000 for target in report["targets"])


def test_a_differing_bit_is_reported_under_its_name(audit, monkeypatch):
    monkeypatch.setitem(custom._ELEMENTWISE, "sqrt", lambda x: x.sqrt() * (1 + 2**-23))
    status, _, errors = audit("mine.py:distil")
    assert status == 1 and "distil gradient" in errors


def test_a_fault_that_the_tracer_and_the_reference_share_is_found(audit, monkeypatch):
    monkeypatch.setitem(operators._OPS, "clone", lambda self, input: input)
    status, _, errors = audit("mine.py:weighted")
    assert status == 1 and "against eager torch gradient: errs by" in errors and "bits differ" not in errors


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("mine.py", "must be FILE.py:NAME"),
        ("other.py:distil", "cannot read other.py"),
        ("mine.py:missing", "does not define missing"),
        ("mine.py:plain", "must come from rlkernels.custom_objective"),
        ("mine.py:bare", "name an objective that has its parameters"),
        ("mine.py:broken", "`cos` is not supported"),
    ],
)
def test_what_cannot_be_audited_is_named(audit, place, cause):
    status, _, errors = audit(place)
    assert status == 2 and cause in errors
