"""Verify: does the evidence support the claim under the policy?

The inputs are three texts: `policy`, `evidence` and `claim`. The model reads them as a pair. The first part is the
policy, a blank line and the evidence, and the second is the claim. If the tokenizer puts no token between the two
parts, a blank line separates them.

The reply:
    status: the verdict. It is the label in `prediction_set` if there is exactly one, and otherwise "unsure".
    prediction_set: the labels that cannot be ruled out, which are those whose probability p has 1 − p ≤ `q_hat`.
    raw_label: the most probable label.
    probabilities: each label's. They equal `softmax(logits.double() / temperature)` bit for bit.
    logits: the model's, in the order of the labels.
    calibrated: whether there is a calibration, which supplies `temperature` and `q_hat`. Without one, the temperature
        is 1, the set holds the top label, and a `warning` says so.
    fallback_used: true if the set is empty and `fallback_to_top` is on. `status` is then the top label.
    model: the folder or name that the handler was built from.
    weights_sha256: the value of that key in the folder's manifest.json, which is not checked. Without it, this is the
        SHA-256 of model.safetensors, or of the shards joined in the order of their names, or null with a `logits_fn`.
    usage: `input_tokens`, and `generated_tokens`, which is always 0.
    timing_ms: under `model`, the time of the forward pass.
"""

import math
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkernels.serving.calibration import ConformalCalibrator
from rlkernels.serving.request import BadRequest, TokenLimit
from rlkernels.serving.schemas import VerifyInputs, validate
from rlkernels.serving.tokenizer import TextTokenizer

_ALL_FIELDS = "policy, evidence and claim"
_UNCALIBRATED = "uncalibrated: there is no calibration.json, so status is the top label and has no coverage guarantee"


def classifier_logits(model: Any) -> Callable[[dict[str, Any]], Tensor]:
    """The default `logits_fn`: the model on whatever its tokenizer gave."""
    vocab_size = getattr(model.config.get_text_config(), "vocab_size", math.inf)

    def logits(request: dict[str, Any]) -> Tensor:
        encoding = {key: ids for key, ids in request.items() if key not in VerifyInputs.model_fields}
        if max(encoding["input_ids"], default=0) >= vocab_size:
            raise BadRequest(f"{_ALL_FIELDS} have a token that the model lacks")
        return model(**{key: torch.tensor([ids], device=model.device) for key, ids in encoding.items()}).logits

    return logits


class Verify:
    name = "verify"
    canary_key = "logits"  # the part of a reply that a canary holds
    shared_numbers = ()  # the fields that may also come in `parameters`

    def __init__(
        self,
        identity: Mapping[str, str | None],
        logits_fn: Callable[[dict[str, Any]], Any],
        tokenizer: TextTokenizer | None,
        max_tokens: int,
        labels: Sequence[str],
        calibrator: ConformalCalibrator | None,
    ) -> None:
        self._identity, self._logits_fn, self._tokenizer = identity, logits_fn, tokenizer
        self._limit = TokenLimit(max_tokens)
        self._calibrated = calibrator is not None
        self._calibrator = calibrator or ConformalCalibrator(labels, temperature=1.0, q_hat=0.0)

    def __call__(self, inputs: Any) -> dict[str, Any]:
        texts = validate(VerifyInputs, inputs).model_dump()
        self._limit.check_texts(_ALL_FIELDS, texts.values())
        encoding = self._encode(**texts)
        n_tokens = len(encoding["input_ids"]) if encoding else None
        self._limit.check(_ALL_FIELDS, n_tokens or 0)

        start = time.perf_counter()
        result = self._logits_fn({**texts, **encoding})
        if isinstance(result, Mapping):
            result, n_tokens = result["logits"], result.get("input_tokens", n_tokens)
            n_tokens = None if n_tokens is None else operator.index(n_tokens)
            self._limit.check(_ALL_FIELDS, n_tokens or 0)
        logits = self._checked(result)
        elapsed = time.perf_counter() - start

        return {
            **self._identity,
            "logits": logits.tolist(),
            **self._predict(logits),
            "usage": {"input_tokens": n_tokens, "generated_tokens": 0},
            "timing_ms": {"model": 1e3 * elapsed},
        }

    @staticmethod
    def as_topk_logprobs(values: Tensor) -> Tensor:
        return values.log_softmax(-1)

    def _encode(self, policy: str, evidence: str, claim: str) -> dict[str, Any]:
        if self._tokenizer is None:
            return {}
        premise = f"{policy}\n\n{evidence}"
        if self._tokenizer.separates_pairs:
            return self._tokenizer.encode(premise, claim)
        return self._tokenizer.encode(f"{premise}\n\n{claim}")

    def _checked(self, result: Any) -> Tensor:
        """A bad result is the server's fault and not the client's, so it is raised."""
        logits, n_labels = torch.as_tensor(result, dtype=torch.float64, device="cpu"), len(self._calibrator.labels)
        if logits.shape not in ((n_labels,), (1, n_labels)):
            raise RuntimeError(
                f"the model must give {n_labels} logits, one a label; got the shape {list(logits.shape)}"
            )
        if not logits.isfinite().all():
            raise RuntimeError("the model gave logits that are not finite")
        return logits.flatten()

    def _predict(self, logits: Tensor) -> dict[str, Any]:
        [prediction] = self._calibrator.predict_detailed(logits)
        if self._calibrated:
            return {**prediction, "calibrated": True}
        top = prediction["raw_label"]
        return {**prediction, "prediction_set": [top], "status": top, "calibrated": False, "warning": _UNCALIBRATED}
