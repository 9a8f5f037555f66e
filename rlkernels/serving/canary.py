"""Requests with the answers of a trusted model, replayed at start-up."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from rlkernels._checks import check_choice, check_number
from rlkernels._files.errors import InputError, naming
from rlkernels._files.json_files import check_version, write_object
from rlkernels.ops.head.topk_divergence import topk_divergence
from rlkernels.serving import checkpoint
from rlkernels.serving.schemas import Canary, unwrap, validate
from rlkernels.serving.score import Score
from rlkernels.serving.verify import Verify

_VERSION = 1

Task = Verify | Score


def record(path: Path, task: Task, requests: Iterable[Any], delta: float, metric: str) -> None:
    check_number("delta", delta, finite=True)
    check_choice("metric", metric, ("tv", "kl"))
    cases = []
    for index, request in enumerate(requests):
        with naming(f"requests[{index}]"):
            inputs, _ = unwrap(request, task.shared_numbers)
            cases.append({"request": inputs, task.canary_key: _answer(task, inputs)})
    if not cases:
        raise ValueError("requests is empty")
    write_object(path, {"version": _VERSION, "metric": metric, "delta": delta, "cases": cases})


def replay(path: Path, task: Task) -> None:
    """Raises unless the model answers every case within the file's δ."""
    values = checkpoint.read_object(path)
    with naming(path):
        check_version(values, "version", _VERSION)
        canary = validate(Canary, values, whole="the file")
    for index, case in enumerate(canary.cases):
        with naming(f"{path}: cases[{index}]"):
            divergence = _divergence(task, case.request, getattr(case, task.canary_key), canary.metric)
        if not divergence <= canary.delta:
            raise InputError(
                f"{path}: the model has drifted: cases[{index}] diverges by {divergence:.3g} ({canary.metric}), "
                f"and delta is {canary.delta:g}. Check the checkpoint and the dtype"
            )


def _answer(task: Task, inputs: Any) -> list[float]:
    if isinstance(inputs, list):
        raise ValueError("a case holds one request, not a list")
    reply: Any = task(inputs)
    return reply[task.canary_key]


def _divergence(task: Task, request: Any, reference: list[float] | None, metric: str) -> float:
    key = task.canary_key
    if reference is None:
        raise ValueError(f"{key} is missing")
    served = _answer(task, unwrap(request, task.shared_numbers)[0])
    if len(reference) != len(served):
        raise ValueError(f"{key} has length {len(reference)}, but the model gives {len(served)}")
    new, old = (task.as_topk_logprobs(torch.tensor(values, dtype=torch.float64)) for values in (served, reference))
    return topk_divergence(new, old, metric=metric).max().item()
