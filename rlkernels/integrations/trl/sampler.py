"""What a sampler returns: whether its log-probs are the model's, whether its lists line up, and them as tensors.

DPPO and the drift statistics would take a sampler that reshapes the model's distribution for movement of the policy. A
setting that only removes tokens, such as `top_k`, does no harm if the trainer knows the candidates that were left, and
normalises over them too. Under DPPO or an `objective`, the trainer asks vLLM for them. Under TRL's loss types it asks
only with `vllm_importance_sampling_correction`, as TRL does.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from rlkernels.backends.vocab_interface import IGNORED_ID

TOP_KEYS = ("top_ids", "top_logprobs")
IMPOSSIBLE = -9999.0  # what a vLLM server sends for −inf
ROUNDING = 1e-3  # by which a sampler's log-prob of a certain token may exceed 0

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


class SamplerCheck:
    """Refuses a reshaped sampler if the loss is anchored on it. If only `drift/` is, it warns once."""

    def __init__(self, args: Any, logprobs_mode: str = "processed_logprobs") -> None:
        self._args, self._logprobs_mode = args, logprobs_mode
        self._has_judged = False

    def check_settings(self, temperature: float, has_candidates: bool, is_anchor: bool) -> None:
        if not (causes := ", ".join(self._causes(temperature, has_candidates))):
            return
        reshaped = f"The sampler is reshaped by {causes}, which the trainer cannot replay."
        remedy = (
            "Settings that only remove tokens, such as top_k, top_p and min_p, are replayed when each token's "
            "candidates are known. A rollout_func returns them as sampling_mask, and a loop_cls as "
            "output_sampling_mask. vLLM gives them from version 0.28 on, with a top_k above 0 in the config, and its "
            "server needs --return-sampling-mask and --logprobs-mode processed_logprobs. Remove any other such setting."
        )
        if is_anchor:
            raise ValueError(f"{reshaped} The loss is anchored on it, and would take that for drift. {remedy}")
        if not self._has_judged:
            self._has_judged = True
            warnings.warn(f"{reshaped} So drift/ will show movement where there is none. {remedy}", stacklevel=1)

    def _causes(self, temperature: float, has_candidates: bool) -> list[str]:
        if (mode := self._logprobs_mode) != "processed_logprobs":
            # Raw log-probs are the model's own at a temperature of 1, however the server then samples.
            is_faithful = mode == "raw_logprobs" and temperature == 1 and not has_candidates
            return [] if is_faithful else [f"temperature={temperature!r} with a vLLM server in --logprobs-mode {mode}"]
        names = ["top_k", "top_p", "min_p", "repetition_penalty"]
        names += ["vllm_structured_outputs_regex"] if getattr(self._args, "use_vllm", False) else []
        settings = {name: getattr(self._args, name, None) for name in names}
        overrides = getattr(self._args, "generation_kwargs", None) or {}
        neutral = {"temperature": (temperature,), **_REWEIGHTING, **({} if has_candidates else _TRUNCATING)}
        return [
            f"generation_kwargs[{name!r}]" if name in overrides else f"{name}={value!r}"
            for name, value in (settings | overrides).items()
            if name in neutral and value is not None and value not in neutral[name]
        ]

    def check_gap(self, logprobs: Tensor, sampler_logprobs: Tensor, is_anchor: bool) -> None:
        """For tokens that the current weights sampled. It catches what no setting shows, as in a `rollout_func`."""
        if self._has_judged:
            return
        self._has_judged = True
        if (gap := (logprobs.exp() - sampler_logprobs.exp()).abs().nanmean().item()) > _LARGE_GAP:
            masks = ", and the loss will mask tokens for it" if is_anchor else ""
            warnings.warn(
                f"Before the first update, the sampler's probabilities differ from the model's by {gap:.2g} on "
                f"average, so drift/ will show movement where there is none{masks}. Check that the sampler has the "
                "same weights and temperature, and whether it applies top_k, top_p or a penalty of its own.",
                stacklevel=1,
            )


def logprobs_mode(trainer: Any) -> str:
    """A colocated engine is always started in the right mode, and only the main process talks to a server."""
    mode = ["processed_logprobs"]
    if trainer.use_vllm and trainer.vllm_mode == "server":
        if trainer.accelerator.is_main_process:
            mode = [trainer.vllm_generation.vllm_client.get_server_info()["model_config"]["logprobs_mode"]]
        broadcast_object_list(mode)
    return mode[0]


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


def check_rollouts(
    n_prompts: int, prompt_ids: Sequence[Any], completion_ids: Sequence[Any], **per_token: Sequence[Any] | None
) -> None:
    """TRL pads each list on its own, so it would train on those of `per_token` that do not line up with the tokens."""
    given = {name: rows for name, rows in per_token.items() if rows is not None}
    for name, rows in {"prompt_ids": prompt_ids, "completion_ids": completion_ids, **given}.items():
        if len(rows) != n_prompts:
            raise ValueError(f"{name} must hold one rollout for each of the {n_prompts} prompts; got {len(rows)}")
    for index, (prompt, completion) in enumerate(zip(prompt_ids, completion_ids, strict=True)):
        if not len(prompt):
            raise ValueError(f"rollout {index} has no prompt_ids, so nothing predicts its first token")
        for name, rows in given.items():
            if (length := 0 if rows[index] is None else len(rows[index])) != len(completion):
                raise ValueError(
                    f"rollout {index} has {len(completion)} tokens in completion_ids but {length} in {name}; "
                    "there must be one value for each token"
                )
        is_own = given["env_mask"][index] if "env_mask" in given else [True] * len(completion)
        own = [position for position, flag in enumerate(is_own) if flag]
        if "logprobs" in given:
            _check_logprobs(index, own, given["logprobs"][index])
        if "sampling_mask" in given:
            _check_candidates(index, own, completion, given["sampling_mask"][index])


def _check_logprobs(index: int, positions: list[int], logprobs: Sequence[float | None]) -> None:
    for position in positions:
        if (value := logprobs[position]) is not None and value > ROUNDING:
            raise ValueError(
                f"rollout {index} has {value:g} in logprobs at token {position}; a log-prob is never above 0"
            )


def _check_candidates(index: int, positions: list[int], tokens: Sequence[int], candidates: Sequence[Any]) -> None:
    for position in positions:
        if tokens[position] not in candidates[position]:
            raise ValueError(
                f"rollout {index} has id {tokens[position]} at token {position}, "
                "which is not among that token's candidates in sampling_mask"
            )


def objective_input(name: str, rows: list[dict[str, Any]], lengths: list[int]) -> Tensor:
    """A column of the dataset or a field of the `rollout_func`, as `[B]`, or as `[B, T]` if it has a value a token."""
    if name not in rows[0]:
        raise ValueError(
            f"the objective reads inputs[{name!r}], which is not in TRL's batch, the dataset or the rollouts"
        )
    try:
        values = [torch.as_tensor(row[name], dtype=torch.float32) for row in rows]
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the objective reads inputs[{name!r}], which must hold numbers for every rollout") from error
    if not any(value.dim() for value in values):
        return torch.stack(values)
    for index, (value, length) in enumerate(zip(values, lengths, strict=True)):
        if value.shape != (length,):
            raise ValueError(f"rollout {index} has {length} tokens in completion_ids but {value.numel()} in {name}")
    return torch.nn.utils.rnn.pad_sequence(values, batch_first=True)


def top_lists(logprobs: Sequence[Any] | None, fields: dict[str, Any], from_vllm: bool) -> dict[str, Any]:
    """`top_ids` and `top_logprobs`, each a list for each token of each rollout."""
    if logprobs is not None and from_vllm:
        return {key: [[getattr(token, key, []) for token in rollout] for rollout in logprobs] for key in TOP_KEYS}
    if logprobs is None or any(fields.get(key) is None for key in TOP_KEYS):
        raise ValueError("dppo_top_k needs the rollout_func to return logprobs, top_ids and top_logprobs")
    return {key: fields[key] for key in TOP_KEYS}


def top_tensors(k: int, top_ids: Sequence[Any], top_logprobs: Sequence[Any]) -> dict[str, Tensor]:
    """`[B, T, k]`, with the most likely token first."""
    shape = len(top_ids), max(map(len, top_ids)), k
    all_ids, all_logprobs = torch.full(shape, IGNORED_ID), torch.full(shape, -math.inf)
    for row, rollout in enumerate(zip(top_ids, top_logprobs, strict=True)):
        tokens = enumerate(zip(*rollout, strict=True))
        ids, logprobs = zip(*(_slots(k, f"rollout {row} at token {at}", *token) for at, token in tokens), strict=True)
        all_ids[row, : len(ids)], all_logprobs[row, : len(ids)] = torch.tensor(ids), torch.tensor(logprobs)
    return dict(zip(TOP_KEYS, (all_ids, all_logprobs), strict=True))


def _slots(k: int, place: str, ids: Sequence[int], logprobs: Sequence[float | None]) -> tuple[list[int], list[float]]:
    if len(ids) != len(logprobs):
        raise ValueError(f"{place} has {len(ids)} top_ids but {len(logprobs)} top_logprobs")
    pairs = zip(ids, logprobs, strict=True)
    known = {int(each): float(value) for each, value in pairs if value is not None and value > IMPOSSIBLE}
    kept = sorted(known, key=known.__getitem__, reverse=True)[:k]
    n_empty = k - len(kept)
    return kept + [IGNORED_ID] * n_empty, [known[each] for each in kept] + [-math.inf] * n_empty
