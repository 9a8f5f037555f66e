"""Temperature scaling (arXiv 1706.04599), then split conformal prediction (arXiv 2107.07511)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from rlkernels._checks import brief, check_flag, check_number, checked_count, finite_number
from rlkernels._files.json_files import check_version

UNSURE = "unsure"
TEMPERATURE_RANGE = (0.01, 1000.0)
_VERSION = 1
_TRUE_NAMES, _FALSE_NAMES = ("true", "yes", "positive", "1"), ("false", "no", "negative", "0")
_BISECTIONS = 60


@dataclass(frozen=True)
class ConformalCalibrator:
    """Turns logits into probabilities, and into the set of labels that cannot be ruled out.

    `fit` makes one from examples, and `from_dict` from the contents of calibration.json. The class works
    without the `serving` extra.

    Args:
        labels: the names, in the order of the logits.
        temperature: divides the logits before the softmax.
        q_hat: a label is in the set if its probability p has 1 − p ≤ `q_hat`.
        fallback_to_top: makes the top label the status of an empty set, in place of "unsure".
        alpha: records what `fit` was asked for.
    """

    labels: Sequence[str]
    temperature: float
    q_hat: float
    fallback_to_top: bool = field(default=False, kw_only=True)
    alpha: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", checked_labels(self.labels))
        check_number("temperature", self.temperature, finite=True)
        check_number("q_hat", self.q_hat, or_equal=True, at_most=1)
        check_flag("fallback_to_top", self.fallback_to_top)
        if self.alpha is not None:
            check_number("alpha", self.alpha, below=1)

    @classmethod
    def fit(
        cls,
        labels: Sequence[str],
        logits: Any,
        targets: Any,
        *,
        alpha: float = 0.1,
        holdout: tuple[Any, Any] | None = None,
        seed: int = 0,
        fallback_to_top: bool = False,
    ) -> "ConformalCalibrator":
        """A calibrator whose set holds the true label of a new example with probability at least 1 − `alpha`.

        Args:
            labels: the names, in the order of the logits.
            logits: `[N, labels]`, of examples that the model was not trained on.
            targets: their true labels, as names or as indices.
            holdout: other `(logits, targets)`, for the threshold. By default a random half, drawn with `seed`, is
                set aside: a threshold from the examples that chose the temperature would void the guarantee.
        """
        labels = checked_labels(labels)
        check_number("alpha", alpha, below=1)
        seed = checked_count("seed", seed, most=2**64 - 1)
        logits, targets = _examples(labels, logits, targets)
        if holdout is None:
            order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(seed))
            kept, held = order[: len(order) // 2], order[len(order) // 2 :]
            held_logits, held_targets, logits, targets = logits[held], targets[held], logits[kept], targets[kept]
        else:
            held_logits, held_targets = _examples(labels, *holdout)
        rank = _conformal_rank(len(held_logits), alpha)
        temperature = _fit_temperature(logits, targets)
        scores = 1 - _probabilities(held_logits, temperature).gather(1, held_targets[:, None])[:, 0]
        return cls(
            labels, temperature, scores.kthvalue(rank).values.item(), fallback_to_top=fallback_to_top, alpha=alpha
        )

    def predict_detailed(self, logits: Any) -> list[dict[str, Any]]:
        """For each row of `[N, labels]` or `[labels]`: `probabilities`, `prediction_set`, `status`, `raw_label` and
        `fallback_used`."""
        rows = _as_rows(logits, len(self.labels))
        probabilities = _probabilities(rows, self.temperature).tolist()
        return [self._predict(*row) for row in zip(probabilities, rows.argmax(1).tolist(), strict=True)]

    def _predict(self, probabilities: list[float], top: int) -> dict[str, Any]:
        by_label = dict(zip(self.labels, probabilities, strict=True))
        members = [label for label, p in by_label.items() if 1 - p <= self.q_hat]
        fallback_used = self.fallback_to_top and not members
        candidates = [self.labels[top]] if fallback_used else members
        return {
            "probabilities": by_label,
            "prediction_set": members,
            "status": candidates[0] if len(candidates) == 1 else UNSURE,
            "raw_label": self.labels[top],
            "fallback_used": fallback_used,
        }

    def to_dict(self) -> dict[str, Any]:
        """The contents of calibration.json."""
        return {
            "version": _VERSION,
            "labels": list(self.labels),
            "temperature": float(self.temperature),
            "q_hat": float(self.q_hat),
            "fallback_to_top": self.fallback_to_top,
            "alpha": None if self.alpha is None else float(self.alpha),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ConformalCalibrator":
        check_version(values, "version", _VERSION)
        known = ["version", *(setting.name for setting in fields(cls))]
        if unknown := [key for key in values if key not in known]:
            raise ValueError(f"unknown key {brief(unknown[0])}; the keys are {', '.join(known)}")
        fallback_to_top, alpha = values.get("fallback_to_top"), values.get("alpha")
        return cls(
            checked_labels(values.get("labels")),
            finite_number("temperature", values.get("temperature")),
            finite_number("q_hat", values.get("q_hat")),
            fallback_to_top=False if fallback_to_top is None else fallback_to_top,
            alpha=None if alpha is None else finite_number("alpha", alpha),
        )


def checked_labels(labels: object) -> tuple[str, ...]:
    if not isinstance(labels, list | tuple) or not all(isinstance(label, str) and label.strip() for label in labels):
        raise TypeError(f"labels must be a list of names; got {brief(labels)}")
    if len(set(labels)) != len(labels) or len(labels) < 2:
        raise ValueError(f"labels must be two or more different names; got {brief(labels)}")
    return tuple(labels)


def label_index(labels: Sequence[str], target: object) -> int:
    if isinstance(target, bool):
        return _boolean_index(labels, target)
    if isinstance(target, str) and target in labels:
        return labels.index(target)
    if isinstance(target, int | float) and target in range(len(labels)):
        index = int(target)
        if str(index) in labels and labels[index] != str(index):
            raise ValueError(f"the label {index} could be a name or an index; write the name, in quotes")
        return index
    raise ValueError(
        f"the label must be one of {', '.join(labels)}, or an index from 0 to {len(labels) - 1}; got {brief(target)}"
    )


def _boolean_index(labels: Sequence[str], target: bool) -> int:
    """False is the first of two labels and true the second, unless their names say otherwise."""
    if len(labels) != 2:
        raise ValueError(f"a boolean label needs exactly two labels; there are {len(labels)}")
    first, second = (label.lower() for label in labels)
    return int(target != (first in _TRUE_NAMES or second in _FALSE_NAMES))


def _as_rows(logits: Any, n_labels: int) -> Tensor:
    rows = torch.as_tensor(logits, dtype=torch.float64).detach()
    if rows.dim() not in (1, 2) or rows.shape[-1] != n_labels:
        raise ValueError(f"logits must have the shape [N, {n_labels}], a column a label; got {list(rows.shape)}")
    rows = rows.reshape(-1, n_labels)
    if len(bad_rows := (~rows.isfinite().all(1)).nonzero()):
        raise ValueError(f"logits must be finite; row {bad_rows[0].item()} is not")
    return rows


def _examples(labels: Sequence[str], logits: Any, targets: Any) -> tuple[Tensor, Tensor]:
    rows = _as_rows(logits, len(labels)).cpu()
    if len(targets) != len(rows):
        raise ValueError(f"there must be one true label for each of the {len(rows)} rows of logits; got {len(targets)}")
    if isinstance(targets, Tensor) and targets.dim() == 1:  # may be millions, so only the distinct ones are looked up
        distinct, inverse = targets.cpu().unique(return_inverse=True)
        return rows, _indices(labels, distinct)[inverse]
    return rows, _indices(labels, targets.tolist() if isinstance(targets, Tensor) else targets)


def _indices(labels: Sequence[str], targets: Any) -> Tensor:
    indices = [label_index(labels, target.item() if hasattr(target, "item") else target) for target in targets]
    return torch.tensor(indices, dtype=torch.long)


def _probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).softmax(-1)


def _conformal_rank(n_examples: int, alpha: float) -> int:
    """⌈(n + 1)(1 − α)⌉ in exact arithmetic: in floats, 10 × (1 − 0.7) is above 3."""
    coverage = 1 - Fraction(str(alpha))
    if (rank := math.ceil((n_examples + 1) * coverage)) > n_examples:
        needed = math.ceil(coverage / (1 - coverage))
        raise ValueError(f"alpha={alpha} needs {needed} or more examples in the threshold's split; it has {n_examples}")
    return rank


def _fit_temperature(logits: Tensor, targets: Tensor) -> float:
    """Minimises the negative log-likelihood. It is convex in 1/T, so the sign of its slope is enough."""
    if not len(logits):
        raise ValueError("the temperature's split has no example")
    margins = logits - logits.gather(1, targets[:, None])
    low, high = TEMPERATURE_RANGE
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        too_sharp = (_probabilities(margins, middle) * margins).sum() > 0
        low, high = (middle, high) if too_sharp else (low, middle)
    return high
