import inspect
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import rlkernels as rk
from rlkernels.audit import batches, cases, registry, replay, targets
from rlkernels.backends import cpu
from rlkernels.backends.reference import loss, objectives
from rlkernels.cli import main
from rlkernels.ops.head import products
from tests.support.targets import DATA, KERNELS

RUN = sorted(str(path) for path in (DATA / "run").glob("*.npz"))


@pytest.fixture
def cpu_only(monkeypatch):
    found = [target for target in targets.find_targets()[0] if target.backend == "cpu"]
    monkeypatch.setattr(replay, "find_targets", lambda: (found, {}))
    monkeypatch.setattr(targets, "_ROUNDS", 1)
    monkeypatch.setattr(replay, "generated_batch", lambda *_: batches.generated_batch(4, 2500))


@pytest.fixture
def only(cpu_only, monkeypatch):
    """`only(op)` leaves the other ops out of the audit, but for the loss, which the forced cases need."""
    return lambda op: monkeypatch.setattr(replay, "CASES", [c for c in registry.CASES if c.op in (op, "policy_loss")])


def audit_as_json(capsys, *paths):
    status = main(["audit", "--json", *map(str, paths)])
    return status, json.loads(capsys.readouterr().out)


def test_a_real_run_passes_from_the_command_line():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, "-m", "rlkernels", "audit", *RUN], text=True, env=environment)
    assert "PASSED: no bit differs on 18 batches" in output
    assert all(name in output for name in cpu.INSTRUCTION_SETS)
    assert torch.cuda.is_available() or "Not audited: triton: no GPU" in output


def test_every_public_op_is_in_the_audit():
    """See `rlkernels.audit.registry.audited`."""
    not_ops = {"RunRecorder", "prefix_tree"}  # they run no kernel
    ops = {name for name in rk.__all__ if inspect.isfunction(op := getattr(rk, name)) or hasattr(op, "update")}
    assert {case.op for case in registry.CASES} == ops - not_ops


def test_every_kernel_of_this_machine_is_audited(capsys, monkeypatch):
    monkeypatch.setattr(replay, "generated_batch", lambda *_: batches.generated_batch(1, 100))
    monkeypatch.setattr(replay, "_KERNEL_DTYPES", [torch.bfloat16])
    status, report = audit_as_json(capsys)
    assert (status, report["passed"], report["batches"]) == (0, True, ["forced cases", "generated batch"])
    assert [target["backend"] for target in report["targets"]][: len(KERNELS)] == [kernel.backend for kernel in KERNELS]
    for target in report["targets"]:
        assert target["bits_differing"] == 0 < target["values_compared"]
        assert (target["speedup"] is None) == (target["instruction_set"] == "interpreter")
        assert list(target["ops"]) == report["ops"] and all(op["values_compared"] for op in target["ops"].values())
    assert not {"RLKERNELS_CPU_ISA", "RLKERNELS_BACKEND"} & set(os.environ)


def test_the_report_names_each_ops_promise_dtypes_and_passes(only, capsys):
    only("linear_logprobs")
    _, report = audit_as_json(capsys)
    loss, head = (report["targets"][0]["ops"][name] for name in ("policy_loss", "linear_logprobs"))
    assert (loss["promise"], head["promise"]) == ("same bits", "torch's accuracy")
    assert loss["dtypes"] == head["dtypes"] == ["float32", "bfloat16", "float16"]
    assert loss["backward"] and head["backward"] and 0 < head["largest_error_ratio"] <= 1
    assert "float64" in report["reference"]["ops"]["linear_logprobs"]["dtypes"]


def test_an_op_that_raises_in_one_dtype_fails_and_stops_nothing(only, monkeypatch, capsys):
    def faulty(device, dtype):
        if dtype is torch.bfloat16:
            raise AttributeError("an absent function")
        return False

    only("linear_logprobs")
    monkeypatch.setattr(products, "has_matrix_instructions", faulty)
    status, report = audit_as_json(capsys)
    assert status == 1 and report["targets"][0]["ops"]["policy_loss"]["passed"]
    assert {(found["op"], found["dtype"], found["problem"]) for found in report["targets"][0]["mismatches"]} == {
        (op, "bfloat16", "raised AttributeError: an absent function")
        for op in ("linear_logprobs", "linear_policy_loss", "linear_divergence")
    }


@pytest.mark.parametrize("factor", [1 + 1e-5, float("nan")])
def test_an_inaccurate_gradient_fails(only, monkeypatch, capsys, factor):
    correct = cpu.logits_gradient

    def faulty(*arguments):
        correct(*arguments)
        arguments[-1].mul_(factor)

    only("token_logprobs")
    monkeypatch.setattr(cpu, "logits_gradient", faulty)
    status, report = audit_as_json(capsys)
    assert status == 1 and not report["reference"]["mismatches"]
    assert report["targets"][0]["mismatches"][0]["result"] == "token_logprobs gradient"


def test_every_objective_is_replayed():
    public = {kind for kind in vars(rk).values() if isinstance(kind, type) and issubclass(kind, rk.Objective)}
    assert {type(options["objective"]) for options in cases._LOSSES.values()} == public - {
        rk.Objective,
        rk.ScoreCentering,
    }


def test_one_wrong_bit_on_one_instruction_set_fails(only, monkeypatch, capsys):
    only("policy_loss")
    correct = cpu.policy_loss

    def faulty(tokens, spec, with_gradient):
        output = correct(tokens, spec, with_gradient)
        if cpu.instruction_set() == "baseline" and spec.objective.name == "dppo_tv" and output.gradient.numel() == 15:
            output.gradient.view(torch.int32)[0, 4] ^= 1
        return output

    monkeypatch.setattr(cpu, "policy_loss", faulty)
    status, report = audit_as_json(capsys)
    assert (status, report["passed"]) == (1, False)
    (wrong,) = [target for target in report["targets"] if target["mismatches"]]
    first = wrong["mismatches"][0]
    assert wrong["instruction_set"] == "baseline"
    assert (first["batch"], first["result"], first["bits_differing"]) == ("forced cases", "DPPO tv gradient", 1)
    assert main(["audit"]) == 1
    output = capsys.readouterr()
    assert "cpu baseline: forced cases: DPPO tv gradient: 1 bits differ" in output.err
    assert "fails on baseline" in output.out


def test_sums_taken_in_another_order_fail(only, monkeypatch, capsys):
    only("policy_loss")
    monkeypatch.setattr(loss, "ordered_sum", lambda x: x.double().sum(-1))
    status, report = audit_as_json(capsys)
    assert status == 1
    assert "packed statistics" in {mismatch["result"] for mismatch in report["targets"][0]["mismatches"]}


def test_a_wrong_reference_is_named(only, monkeypatch, capsys):
    only("policy_loss")
    monkeypatch.setitem(objectives.OBJECTIVES, "dppo_tv", objectives.dppo(lambda token, p, q: 0 * p))
    status, report = audit_as_json(capsys)
    assert status == 1 and "rises too far with the advantage" in report["wrong_forced_cases"]


def test_no_kernel_is_no_proof(only, monkeypatch, capsys):
    only("policy_loss")
    monkeypatch.setattr(replay, "find_targets", lambda: ([], {"cpu": "not built"}))
    assert main(["audit"]) == 1
    output = capsys.readouterr().out
    assert "there is no kernel to audit" in output and "kept" not in output


def test_a_gpu_without_kernels_fails(only, monkeypatch, capsys):
    only("policy_loss")
    found, _ = replay.find_targets()
    monkeypatch.setattr(replay, "find_targets", lambda: (found, {"triton": "too old"}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main(["audit"]) == 1
    assert "this machine's GPU cannot be loaded" in capsys.readouterr().out


def test_every_shape_of_batch_passes(cpu_only, tmp_path, capsys):
    new, old, advantages, mask = (x.numpy() for x in batches.generated_batch(3, 40))
    shapes = {
        "one advantage a sequence": (new, old, advantages[:, 0], mask),
        "as a column of integers": (new, old, np.array([[1], [0], [-1]]), mask),
        "one sequence": (new[0], old[0], advantages[0, :1], mask[0]),
        "half precision": (new.astype(np.float16), old.astype(np.float16), advantages, mask),
        "all padding": (new, old, advantages, mask & False),
        "no tokens": (new[:, :0], old[:, :0], advantages[:, 0], mask[:, :0]),
        "no sequences": (new[:0], old[:0], advantages[:0, 0], mask[:0]),
    }
    for name, arrays in shapes.items():
        np.savez(tmp_path / name, **dict(zip(("current_lp", "sampler_lp", "adv", "mask"), arrays, strict=True)))
    status, report = audit_as_json(capsys, *tmp_path.iterdir())
    assert (status, len(report["batches"])) == (0, len(shapes) + 2), report


def test_a_files_name_stays_text(only, monkeypatch, tmp_path, capsys):
    only("dppo_mask")
    monkeypatch.setattr(cpu, "dppo_mask", None)
    path = tmp_path / "[red]\x1b[2J\n.npz"
    np.savez(path, **{key: array.astype(np.float64) for key, array in np.load(RUN[0]).items()})
    assert main(["audit", str(path)]) == 1
    for output in capsys.readouterr():
        assert r"[red]\x1b[2J\n.npz" in output and "\x1b" not in output


def test_float64_batches_with_nans_are_replayed_in_float32(cpu_only, tmp_path, capsys):
    arrays = {key: array.astype(np.float64) for key, array in np.load(RUN[0]).items()}
    arrays["current_lp"][0, 0] = np.nan
    np.savez(tmp_path / "wide.npz", **arrays)
    status, report = audit_as_json(capsys, tmp_path / "wide.npz")
    assert status == 0 and "rounded" in report["notes"][0]


def test_a_bad_file_is_named(cpu_only, tmp_path, capsys):
    np.savez(tmp_path / "short.npz", current_lp=np.zeros(3))
    assert main(["audit", str(tmp_path / "short.npz")]) == 2
    error = capsys.readouterr().err
    assert "short.npz" in error and "sampler_lp" in error
