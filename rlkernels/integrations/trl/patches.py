"""Everything that we replace or wrap in TRL and Transformers, other than by overriding a trainer's method."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer import DEFAULT_CALLBACKS
from trl.trainer.utils import add_fused_lm_head

from rlkernels.integrations.trl.config import OwnSettings, unknown_to_trl

_config_being_read: ContextVar[object] = ContextVar("config_being_read", default=None)


class _RefusesUnreadSettings(TrainerCallback):
    """Makes a trainer that is not ours refuse a config whose settings it would ignore."""

    def on_init_end(self, args: Any, *_: Any, **__: Any) -> None:
        if isinstance(args, OwnSettings) and _config_being_read.get() is not args and (names := unknown_to_trl(args)):
            raise ValueError(
                f"trl.{args._trainer_name} does not know {', '.join(names)}; "
                f"import {args._trainer_name} from rlkernels.integrations.trl too"
            )


# A config is never told which trainer it was given to, but every trainer shows its config to the default callbacks.
DEFAULT_CALLBACKS.append(_RefusesUnreadSettings)


class _NoLayer:
    pass


@contextmanager
def constructing(stock_class: type, args: Any) -> Iterator[None]:
    """Our trainers call the constructor of `stock_class` inside this."""
    # The constructor looks these up as it runs. It refuses an adapter on the head, which its own scoring would miss.
    replaced = {"BaseTunerLayer": _NoLayer, "add_fused_lm_head": _add_copyable_head}
    namespace = vars(sys.modules[stock_class.__module__])
    originals = {name: namespace[name] for name in replaced if name in namespace}
    namespace.update({name: replaced[name] for name in originals})
    token = _config_being_read.set(args)
    try:
        yield
    finally:
        _config_being_read.reset(token)
        namespace.update(originals)


def _add_copyable_head(model: Any, cast_lm_head_to_fp32: bool = False, **options: Any) -> None:
    """TRL's head, for subclasses that call it. TRL's patches are closures, so a copy would run the original."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    # Kept on the model, where a copy rebinds it. Each trainer that the model is given to adds one.
    model._earlier_forwards = (*getattr(model, "_earlier_forwards", ()), model.forward)
    own = len(model._earlier_forwards) - 1
    add_fused_lm_head(model, cast_lm_head_to_fp32=cast_lm_head_to_fp32, **options)
    fused_forward = model.forward.__func__

    # generate() checks its arguments against this signature.
    @functools.wraps(type(model).forward)
    def forward(self: Any, *args: Any, fused_lm_head: bool = False, **keywords: Any) -> Any:
        if fused_lm_head:
            return fused_forward(self, *args, fused_lm_head=True, **keywords)
        return self._earlier_forwards[own](*args, **keywords)

    model.forward = MethodType(forward, model)
    if cast_lm_head_to_fp32:
        _cast_by_hook(model.lm_head)


def _cast_by_hook(head: Any) -> None:
    """TRL's cast replaces the head's `forward`, after which it no longer passes for one matrix."""
    if hasattr(head, "base_layer"):
        raise ValueError("cast_lm_head_to_fp32 is not supported with an adapter on lm_head")
    del head.forward
    if hasattr(head, "_hf_hook"):  # Accelerate's, for a model spread over devices
        add_hook_to_module(head, head._hf_hook)
    head.register_forward_pre_hook(_to_float32)


def _to_float32(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


@torch.no_grad()
def complete_reference_adapter(model: Any) -> None:
    """TRL's copy of a loaded adapter misses the weights whose names end with the adapter's, such as embeddings'."""
    if is_peft_model(model) and "ref" in model.peft_config:
        for name, weight in model.named_parameters():
            if name.endswith(".default"):
                model.get_parameter(name.removesuffix("default") + "ref").copy_(weight)


@contextmanager
def asking_for_candidates(args: Any) -> Iterator[None]:
    """TRL builds a vLLM engine that returns each token's candidates only while its correction is switched on."""
    correction = args.vllm_importance_sampling_correction
    # With the correction on, TRL refuses structured outputs on an engine too old to give candidates.
    is_structured = args.vllm_structured_outputs_regex or "structured_outputs" in (args.generation_kwargs or {})
    args.vllm_importance_sampling_correction = correction or not is_structured
    try:
        yield
    finally:
        args.vllm_importance_sampling_correction = correction


class _Logprob(float):
    """A sampled token's log-prob, which takes the top tokens along while TRL cuts and joins the turns of a rollout."""

    top_ids: list[int]
    top_logprobs: list[float | None]


def ask_vllm_for_top_tokens(engine: Any, k: int) -> None:
    """TRL reads the first of each token's log-probs as the sampled one's, and drops the others."""
    generate = engine.generate

    def with_top_tokens(*args: Any, **keywords: Any) -> tuple[Any, ...]:
        prompt_ids, completion_ids, logprobs, ids, candidates = generate(*args, **keywords)
        sampled = [
            [[_sampled(*token)] for token in zip(*rollout, strict=True)]
            for rollout in zip(completion_ids, ids, logprobs, strict=True)
        ]
        return prompt_ids, completion_ids, sampled, ids, candidates

    engine.logprobs, engine.generate = k, with_top_tokens


def _sampled(token: int, ids: list[int], logprobs: list[float | None]) -> _Logprob:
    value = logprobs[ids.index(token)]
    logprob = _Logprob(math.nan if value is None else value)
    logprob.top_ids, logprob.top_logprobs = ids, logprobs
    return logprob


def ask_worker_for_top_tokens(worker: Any, args: Any, k: int) -> None:
    """The asynchronous trainer's worker asks for them only for score centering."""
    asking = worker._loop_kwargs["config"] = copy.copy(args)
    asking.score_centering, asking.num_sampler_logprobs = True, k


def watch_samples(trainer: Any, watch: Callable[[Any], None]) -> None:
    """Shows `watch` each sample that the asynchronous trainer takes from its worker. Only the main process has any."""
    if (dataset := trainer._rollout_dataset) is not None:
        dataset.queue = _WatchedQueue(dataset.queue, watch)


class _WatchedQueue:
    def __init__(self, queue: Any, watch: Callable[[Any], None]) -> None:
        self._queue, self._watch = queue, watch

    def get(self, **options: Any) -> Any:
        if not isinstance(item := self._queue.get(**options), int):  # a number stands for a dropped group
            self._watch(item)
        return item

    def qsize(self) -> int:
        return self._queue.qsize()


def watch_rewards(trainer: Any, watch: Callable[[Tensor], None]) -> None:
    """Shows `watch` all ranks' training rewards, as `[rollouts, functions]`. TRL shows them to no callback."""
    calculate_rewards = trainer._calculate_rewards

    def watched(*args: Any, **keywords: Any) -> Tensor:
        by_function = calculate_rewards(*args, **keywords)
        if trainer.model.training:
            watch(by_function)
        return by_function

    trainer._calculate_rewards = watched
