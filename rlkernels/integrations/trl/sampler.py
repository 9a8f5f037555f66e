"""Finds what makes a sampler's log-probs differ from the model's while the weights are the same.

DPPO and the drift statistics would take such a difference for movement of the policy. A setting that only removes
tokens, such as `top_k`, does no harm if the trainer knows the candidates that were left, and normalises over them too.
Under DPPO or an `objective`, the trainer asks vLLM for them. Under TRL's loss types it asks only with
`vllm_importance_sampling_correction`, as TRL does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

# The settings of vLLM and Transformers that reshape the distribution, each with the values at which it does nothing.
# The first kind only removes tokens, which the trainer can replay when it is told which ones were left.
_TRUNCATING: dict[str, tuple[Any, ...]] = {
    "top_k": (0, -1),
    "top_p": (1,),
    "typical_p": (1,),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_tokens", "min_length", "min_new_tokens"), (0,)),
    **dict.fromkeys(("bad_words", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("allowed_token_ids", "structured_outputs", "vllm_structured_outputs_regex"), ()),
}
_REWEIGHTING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("logit_bias", "sequence_bias", "logits_processors"), ({}, [])),
}
# The mean gap between two probabilities of a token, beyond which rounding in the sampler is no explanation.
_LARGE_GAP = 0.03


def reshaping_settings(trainer: Any, has_candidates: bool) -> list[str]:
    """One clause for each setting that the trainer cannot replay."""
    args = trainer.args
    settings = {name: getattr(args, name) for name in ("top_k", "top_p", "min_p", "repetition_penalty")}
    if trainer.use_vllm:
        settings["vllm_structured_outputs_regex"] = args.vllm_structured_outputs_regex
    overrides = args.generation_kwargs or {}
    neutral = {"temperature": (trainer.temperature,), **_REWEIGHTING, **({} if has_candidates else _TRUNCATING)}
    clauses = [
        f"generation_kwargs[{name!r}]" if name in overrides else f"{name}={value!r}"
        for name, value in (settings | overrides).items()
        if name in neutral and value is not None and value not in neutral[name]
    ]
    if trainer.temperature != 1 and (mode := _server_logprobs_mode(trainer)) != "processed_logprobs":
        clauses.append(f"temperature={trainer.temperature!r} with a vLLM server in --logprobs-mode {mode}")
    return clauses


def _server_logprobs_mode(trainer: Any) -> str:
    """A colocated engine is always started in the right mode, and only the main process talks to a server."""
    if trainer.use_vllm and trainer.vllm_mode == "server" and trainer.accelerator.is_main_process:
        return trainer.vllm_generation.vllm_client.get_server_info()["model_config"]["logprobs_mode"]
    return "processed_logprobs"


def reshaping_warning(clauses: list[str], is_anchor: bool) -> str:
    return (
        f"The sampler is reshaped by {', '.join(clauses)}, which the trainer cannot replay. If its log-probs are "
        f"those of the reshaped distribution, {_consequence(is_anchor)} Settings that only remove tokens, such as "
        "top_k, are replayed when the candidates are known: return sampling_mask from a rollout_func, or use vLLM "
        "0.28 or later with vllm_importance_sampling_correction."
    )


def gap_warning(logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, is_anchor: bool) -> str | None:
    """For tokens that the current weights sampled. It catches what no setting shows, as inside a `rollout_func`."""
    gap = (logprobs.exp() - sampler_logprobs.exp())[mask != 0].abs().nanmean().item()
    if not gap > _LARGE_GAP:
        return None
    return (
        f"Before the first update, the sampler's probabilities differ from the model's by {gap:.2g} on average, so "
        f"{_consequence(is_anchor)} Check that the sampler has the same weights and temperature, and whether it "
        "applies top_k, top_p or a penalty of its own."
    )


def _consequence(is_anchor: bool) -> str:
    masks = ", and the loss will mask tokens for it" if is_anchor else ""
    return f"drift/ will show movement where there is none{masks}."


def check_candidates_are_bounded(args: Any) -> None:
    """For an engine that returns candidates. TRL's config checks this too, but only while its correction is on."""
    overrides = args.generation_kwargs or {}
    if ((top_k := overrides.get("top_k", args.top_k)) or 0) <= 0:
        name = "generation_kwargs['top_k']" if "top_k" in overrides else "top_k"
        raise ValueError(
            f"vLLM needs a top_k above 0, such as 512, to return each token's candidates; got {name}={top_k!r}. The "
            "trainer asks for them so that top_k, top_p and min_p do not look like drift. Under DPPO or an objective, "
            "it does so even with vllm_importance_sampling_correction=False."
        )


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
