"""Requests with the answers of a trusted model, replayed at start-up."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_number, finite_number, finite_numbers
from rlkernels._files.errors import InputError, naming
from rlkernels._files.writing import write_object
from rlkernels.ops.head.topk_divergence import topk_divergence
from rlkernels.serving import files
from rlkernels.serving.request import unwrap

DEFAULT_DELTA = 1e-3
_VERSION = 1


class Task(Protocol):
    name: str
    canary_key: str  # the part of a reply that a case holds
    shared_numbers: tuple[str, ...]  # the fields that may also come in `parameters`

    def __call__(self, inputs: Any) -> Any: ...

    def as_topk_logprobs(self, values: Tensor) -> Tensor: ...


def record(path: Path, task: Task, requests: Iterable[Any], delta: float, metric: str) -> None:
    _check_settings(delta, metric)
    cases = []
    for index, request in enumerate(requests):
        with naming(f"requests[{index}]"):
            inputs = unwrap(request, task.shared_numbers).inputs
            cases.append({"request": inputs, task.canary_key: _answer(task, inputs)})
    if not cases:
        raise ValueError("requests is empty")
    write_object(path, {"version": _VERSION, "metric": metric, "delta": delta, "cases": cases})


def replay(path: Path, task: Task) -> None:
    """Raises unless the model answers every case within the file's δ."""
    canary = files.read_object(path)
    with naming(path):
        files.check_format(canary, _VERSION, ("metric", "delta", "cases"))
        delta, metric = finite_number("delta", canary.get("delta")), canary.get("metric") or "tv"
        _check_settings(delta, metric)
        if not isinstance(cases := canary.get("cases"), list) or not cases:
            raise ValueError("cases must be a list of one or more cases")
    for index, case in enumerate(cases):
        with naming(f"{path}: cases[{index}]"):
            divergence = _divergence(task, case, metric)
        if not divergence <= delta:
            raise InputError(
                f"{path}: the model has drifted: cases[{index}] diverges by {divergence:.3g} ({metric}), "
                f"and delta is {delta:g}. Check the checkpoint and the dtype"
            )


def _check_settings(delta: float, metric: str) -> None:
    check_number("delta", delta, finite=True)
    check_choice("metric", metric, ("tv", "kl"))


def _answer(task: Task, inputs: Any) -> list[float]:
    if isinstance(inputs, list):
        raise ValueError("a case holds one request, not a list")
    return task(inputs)[task.canary_key]


def _divergence(task: Task, case: object, metric: str) -> float:
    key = task.canary_key
    if not isinstance(case, dict) or not {"request", key} <= set(case):
        raise ValueError(f"must be an object with request and {key}")
    reference = finite_numbers(key, case[key])
    served = _answer(task, unwrap(case["request"], task.shared_numbers).inputs)
    if len(reference) != len(served):
        raise ValueError(f"{key} has length {len(reference)}, but the model gives {len(served)}")
    new, old = (task.as_topk_logprobs(torch.tensor(values, dtype=torch.float64)) for values in (served, reference))
    return topk_divergence(new, old, metric=metric).max().item()
