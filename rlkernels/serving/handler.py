"""`EndpointHandler`: builds the task that fits a model folder, and answers requests with it."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlkernels._checks import checked_count
from rlkernels._files.errors import InputError, naming
from rlkernels._files.extras import require
from rlkernels._files.paths import user_path
from rlkernels.serving import checkpoint
from rlkernels.serving.calibration import ConformalCalibrator, checked_labels
from rlkernels.serving.language_model import LanguageModel
from rlkernels.serving.request import DEFAULT_MAX_ITEMS, DEFAULT_MAX_REQUEST_TOKENS, BadRequest
from rlkernels.serving.tokenizer import TextTokenizer

_Path = str | os.PathLike[str]


class EndpointHandler:
    """A handler for Hugging Face Inference Endpoints: Verify for a sequence classifier, Score for a causal LM.

    It loads only safetensors weights, and never runs code from the model's folder. It raises a ValueError if a file
    there is damaged, if the checkpoint lacks some weights, or if two sources of labels disagree. The fields of requests
    and replies are in `help("rlkernels.serving.verify")` and `help("rlkernels.serving.score")`.

    Args:
        path: a model's folder, or its name on the hub.
        logits_fn: replaces the loader and the classifier. It gets a dict of `policy`, `evidence` and `claim`, already
            checked, with `input_ids` and the tokenizer's other outputs if the folder has one. It returns the logits, or
            refuses the request by raising `BadRequest`. A function that tokenises for itself must keep special tokens
            out of the text, and should return `{"logits": ..., "input_tokens": n}`.
        labels: the names of the logits, where neither config.json nor calibration.json has them.
        calibration: a file to read in place of the folder's calibration.json.
        canary: a file to replay in place of the folder's canary.json.
        device: by default the GPU, if there is one.
        dtype: by default the checkpoint's on a GPU, and float32 on a CPU.
        max_tokens: of one item; by default 16,384, or the model's own limit if that is lower. It cannot pass the
            model's limit. With `logits_fn`, set it if the tokenizer does not state that limit.
        max_items: of a list that Score is given; by default 256.
        max_request_tokens: of such a list's items together; by default 131,072, or `max_tokens` if that is higher.

    Each limit on tokens also limits the text, to 16 characters for each token and never to fewer than 65,536.
    Characters are counted first, so a huge text is refused without being tokenised. Nothing is ever truncated.
    """

    def __init__(
        self,
        path: _Path,
        *,
        logits_fn: Callable[[dict[str, Any]], Any] | None = None,
        labels: Sequence[str] | None = None,
        calibration: _Path | None = None,
        canary: _Path | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        max_tokens: int | None = None,
        max_items: int | None = None,
        max_request_tokens: int | None = None,
    ) -> None:
        # The tasks' schemas need pydantic. Calibration and the other commands import this package without it.
        require("pydantic")
        from rlkernels.serving.canary import Task, replay
        from rlkernels.serving.schemas import unwrap
        from rlkernels.serving.score import Score
        from rlkernels.serving.verify import Verify, classifier_logits

        max_tokens = _given_counts(max_tokens=max_tokens).get("max_tokens")
        list_limits = _given_counts(max_items=max_items, max_request_tokens=max_request_tokens)
        name, folder = os.fspath(path), checkpoint.find_folder(path, with_weights=logits_fn is None)
        calibration = _given_or_found(calibration, folder / checkpoint.CALIBRATION_FILE)
        if logits_fn is None:
            task = checkpoint.task_of(folder)
            if task == "score" and (calibration or labels) is not None:
                raise InputError(f"{calibration or 'labels'} is for a classifier, and {name} is a language model")
            model = checkpoint.load_model(folder, task, device, dtype)
        elif not callable(logits_fn):
            raise TypeError(f"logits_fn must be a function; got {type(logits_fn).__name__}")
        elif device is not None or dtype is not None:
            raise InputError("device and dtype have no effect on logits_fn, which brings its own model")
        else:
            task, model = "verify", None
        if task == "verify" and list_limits:
            raise InputError(f"{min(list_limits)} is for a language model; a classifier takes no list")
        tokenizer = TextTokenizer.find(folder)
        self._max_tokens = checkpoint.token_limit(max_tokens, tokenizer.limit if tokenizer else None, model)

        self._task: Task
        if task == "score":
            with checkpoint.loading(folder, [checkpoint.CONFIG_FILE]):  # some bad settings show only in a forward pass
                language_model = LanguageModel(model, self._max_tokens)
            defaults = {
                "max_items": DEFAULT_MAX_ITEMS,
                "max_request_tokens": max(DEFAULT_MAX_REQUEST_TOKENS, self._max_tokens),
            }
            self._task = Score(name, language_model, tokenizer, max_tokens=self._max_tokens, **defaults | list_limits)
        else:
            digest, calibrator = checkpoint.manifest_sha256(folder), _read_calibrator(calibration)
            if logits_fn is None:
                if tokenizer is None:
                    raise InputError(f"{folder} has no tokenizer")
                logits_fn, digest = classifier_logits(model), digest or checkpoint.weights_sha256(folder)
            labels = _agreed_labels(labels, calibrator, folder, model)
            identity = {"model": name, "weights_sha256": digest}
            self._task = Verify(identity, logits_fn, tokenizer, self._max_tokens, labels, calibrator)

        self._unwrap = partial(unwrap, shared_numbers=self._task.shared_numbers)
        # Neither a fast tokenizer nor every model may be called from two threads at once.
        self._lock = threading.Lock()
        if canary := _given_or_found(canary, folder / checkpoint.CANARY_FILE):
            with torch.inference_mode():
                replay(canary, self._task)

    @property
    def task(self) -> str:
        """`verify` or `score`."""
        return self._task.name

    @property
    def max_tokens(self) -> int:
        return self._max_tokens

    def __call__(self, data: Any) -> Any:
        """A JSON-ready reply, which for a bad request is `{"error": ...}`. A fault of the model is raised.

        `data` is `{"inputs": ...}` or the bare inputs, as an object or as a JSON string. A field that is null counts as
        absent, except for Score's `ratio_cap`. A request is bad if its JSON is invalid, if a field is missing, blank,
        unknown or of the wrong type, if two lengths differ, or if it passes a limit.

        Hugging Face's clients may send `options` and `parameters` beside `inputs`. Score takes a `temperature` from
        `parameters` for each item that has none. Options meant for the platform, such as `wait_for_model`, are skipped.
        Any other entry has no effect, and the reply names it in a list called `ignored`.
        """
        try:
            inputs, ignored = self._unwrap(data)
            with self._lock, torch.inference_mode():
                reply = self._task(inputs)
        except BadRequest as error:
            return {"error": str(error)}
        if ignored:
            for item in reply if isinstance(reply, list) else [reply]:
                item["ignored"] = ignored
        return reply

    def write_canary(self, path: _Path, requests: Iterable[Any], *, delta: float = 1e-3, metric: str = "tv") -> None:
        """Saves this model's answers, which later start-ups must reproduce. To accept new weights, delete the file.

        Args:
            path: the file. The handler replays a canary.json in the model's folder without being asked.
            requests: single requests, and no lists. Choose ones on which the model hesitates, because a probability
                near 1 hardly moves.
            delta: the largest `topk_divergence` allowed between a saved answer and a new one. Verify compares the
                distributions over the labels, before calibration. For Score, the token that differs most decides. A
                16-bit dtype may need a larger value on other hardware.
            metric: `"tv"` or `"kl"`.
        """
        from rlkernels.serving.canary import record

        with self._lock, torch.inference_mode():
            record(user_path(path), self._task, requests, delta, metric)


def _given_counts(**counts: int | None) -> dict[str, int]:
    try:
        return {name: checked_count(name, count, least=1) for name, count in counts.items() if count is not None}
    except (TypeError, ValueError) as error:
        raise InputError(error) from None


def _given_or_found(given: _Path | None, default: Path) -> Path | None:
    if given is not None:
        return user_path(given)
    # A broken link must fail the start, not switch a check off.
    return default if os.path.lexists(default) else None


def _read_calibrator(path: Path | None) -> ConformalCalibrator | None:
    if path is None:
        return None
    values = checkpoint.read_object(path)
    with naming(path):
        return ConformalCalibrator.from_dict(values)


def _agreed_labels(
    given: Sequence[str] | None, calibrator: ConformalCalibrator | None, folder: Path, model: Any
) -> tuple[str, ...]:
    """Every source of names must agree, since labels in another order would turn verdicts round unnoticed."""
    configured = checkpoint.configured_labels(folder)
    if model is not None:
        configured = configured or _placeholders(model.config.num_labels)
    sources = {"labels": given, "the calibration": calibrator.labels if calibrator else None}
    if configured and (configured != _placeholders(len(configured)) or not any(sources.values())):
        sources[checkpoint.CONFIG_FILE] = configured
    named = {}
    for source, labels in sources.items():
        if labels is not None:
            with naming(source):
                named[source] = checked_labels(labels)
    if not named:
        raise InputError(f"logits_fn needs labels: give labels=, or put a {checkpoint.CALIBRATION_FILE} in {folder}")
    agreed, *others = set(named.values())
    if others:
        raise InputError("the labels differ: " + "; ".join(f"{key} has {list(names)}" for key, names in named.items()))
    if model is not None and len(agreed) != model.config.num_labels:
        raise InputError(f"the model gives {model.config.num_labels} logits, but the labels are {list(agreed)}")
    return agreed


def _placeholders(count: int) -> list[str]:
    """What Transformers calls labels that nobody has named."""
    return [f"LABEL_{index}" for index in range(count)]
