"""Score: a completion's log-probs and entropy, and how far its sampler was from them.

The inputs are one item, or a list of items, which gives a list of replies. Each item is scored alone, so its result
does not depend on the others. One bad item fails the whole list.

An item:
    prompt or prompt_ids: the prompt, as text or as token ids.
    completion or completion_ids: the completion, likewise. To check a sampler, send the ids that it drew.
    temperature: optional, from 0.001 to 1,000. Send the sampler's if its log-probs include it.
    sampler_logprobs: optional. It holds one finite number for each token of the completion.
    advantages: optional, and only with `sampler_logprobs`. It is one number, or one for each token. Values so large
        that the loss overflows float32 are a bad request.
    dppo: optional, and only with `sampler_logprobs`. It holds the arguments of `DPPO`, such as {"delta": 0.2}.
        {"ratio_cap": null} lifts the cap.

The reply:
    completion_ids, logprobs, entropy: one value for each token of the completion.
    drift: with `sampler_logprobs`, the result of `drift_stats`. Without `advantages`, no token counts as masked or
        clipped.
    dppo_mask, loss: with `advantages`. The mask is true where DPPO keeps a token, and the loss is DPPO's, averaged over
        the tokens.
    model, usage, timing_ms: as in Verify. `input_tokens` counts the prompt and the completion.

When you send text, the model reads the tokenizer's start marker, if it adds one, and then tokens that spell the prompt
and the completion. No end token or space comes between the two, and no token spans both. The tokenizer's own
normalisation, such as lower-casing, still applies. A text that the tokenizer cannot spell is a bad request. So is
one that spells a special token and comes with `sampler_logprobs`, since the sampler did not read it as text.

Score finds the model's head as `model_logprobs` does, measures its scale and softcap at start-up, and never holds the
logits. The exception is a model whose head is not one linear layer, or that changes its logits in some other way. Such
a model is scored from its own logits, and the log has a warning that says so.
"""

import math
import time
from typing import Any, NamedTuple

from torch import Tensor

from rlkernels.objectives import DPPO
from rlkernels.ops.tokens.dppo_mask import dppo_mask
from rlkernels.ops.tokens.drift_stats import drift_stats
from rlkernels.ops.tokens.policy_loss import policy_loss
from rlkernels.serving.language_model import LanguageModel
from rlkernels.serving.request import BadRequest, TokenLimit
from rlkernels.serving.schemas import ScoreInputs, score_schema, validate
from rlkernels.serving.tokenizer import TextTokenizer


class _Rollout(NamedTuple):
    prefix: str  # goes before the name of a field in a message
    fields: ScoreInputs[int]
    prompt_ids: list[int]
    completion_ids: list[int]

    @property
    def n_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.completion_ids)


class Score:
    name = "score"
    canary_key = "logprobs"
    shared_numbers = ("temperature",)

    def __init__(
        self,
        model_name: str,
        model: LanguageModel,
        tokenizer: TextTokenizer | None,
        *,
        max_tokens: int,
        max_items: int,
        max_request_tokens: int,
    ) -> None:
        self._model_name, self._model, self._tokenizer = model_name, model, tokenizer
        self._item_limit, self._list_limit = TokenLimit(max_tokens), TokenLimit(max_request_tokens)
        self._max_items, self._schema = max_items, score_schema(model.vocab_size)

    def __call__(self, inputs: Any) -> dict[str, Any] | list[dict[str, Any]]:
        if not isinstance(inputs, list):
            return self._score(self._read("", validate(self._schema, inputs)))
        # All are checked before any is scored. Each runs alone, so its result does not depend on its neighbours.
        return [self._score(rollout) for rollout in self._read_list(inputs)]

    @staticmethod
    def as_topk_logprobs(values: Tensor) -> Tensor:
        return values[:, None]  # each token against all others

    def _read_list(self, inputs: list[Any]) -> list[_Rollout]:
        if not inputs:
            raise BadRequest("inputs is an empty list")
        if len(inputs) > self._max_items:
            raise BadRequest(f"inputs has {len(inputs):,} items; the limit is {self._max_items:,}")
        prefixes = [f"inputs[{index}]." for index in range(len(inputs))]
        items = [validate(self._schema, item, prefix) for item, prefix in zip(inputs, prefixes, strict=True)]
        texts = (text for item in items for text in (item.prompt, item.completion))
        self._list_limit.check_texts("the items of inputs", texts)
        rollouts, n_tokens = [], 0
        for prefix, item in zip(prefixes, items, strict=True):
            rollouts.append(self._read(prefix, item))
            n_tokens += rollouts[-1].n_tokens
            self._list_limit.check(f"the first {len(rollouts):,} items of inputs", n_tokens)
        return rollouts

    def _read(self, prefix: str, fields: ScoreInputs[int]) -> _Rollout:
        names = f"{prefix}prompt{'' if fields.prompt else '_ids'} and completion{'' if fields.completion else '_ids'}"
        self._item_limit.check_texts(names, (fields.prompt, fields.completion))
        rollout = _Rollout(
            prefix,
            fields,
            fields.prompt_ids or self._encode(prefix, "prompt", fields),
            fields.completion_ids or self._encode(prefix, "completion", fields),
        )
        self._item_limit.check(names, rollout.n_tokens)
        length = len(rollout.completion_ids)
        for key, values in (("sampler_logprobs", fields.sampler_logprobs), ("advantages", fields.advantages)):
            if isinstance(values, list) and len(values) != length:
                raise BadRequest(f"{prefix}{key} has length {len(values):,}, but the completion has length {length:,}")
        return rollout

    def _encode(self, prefix: str, key: str, fields: ScoreInputs[int]) -> list[int]:
        name, text = prefix + key, getattr(fields, key)
        if (tokenizer := self._tokenizer) is None:
            raise BadRequest(f"{name} cannot be read, because the model has no tokenizer; send {key}_ids")
        if fields.sampler_logprobs and (special := next((it for it in tokenizer.special_texts if it in text), None)):
            raise BadRequest(f"{name} has {special}, which is text here but one token to a sampler; send {key}_ids")
        ids = tokenizer.prompt_ids(text) if key == "prompt" else tokenizer.completion_ids(text, fields.prompt)
        if ids is None:
            raise BadRequest(f"{name} cannot be spelt in this tokenizer's tokens; send {key}_ids")
        if not ids or max(ids) >= self._model.vocab_size:
            raise BadRequest(f"{name} has a token that the model lacks" if ids else f"{name} has no tokens")
        return ids

    def _score(self, rollout: _Rollout) -> dict[str, Any]:
        start = time.perf_counter()
        logprobs, entropy = self._model.score(rollout.prompt_ids, rollout.completion_ids, rollout.fields.temperature)
        if not logprobs.isfinite().all():
            raise RuntimeError("the model gave log-probs that are not finite")
        elapsed = time.perf_counter() - start
        return {
            "model": self._model_name,
            "completion_ids": rollout.completion_ids,
            "logprobs": logprobs.tolist(),
            "entropy": entropy.tolist(),
            **_compare_with_sampler(logprobs, rollout),
            "usage": {"input_tokens": rollout.n_tokens, "generated_tokens": 0},
            "timing_ms": {"model": 1e3 * elapsed},
        }


def _compare_with_sampler(logprobs: Tensor, rollout: _Rollout) -> dict[str, Any]:
    fields = rollout.fields
    if fields.sampler_logprobs is None:
        return {}
    dppo = fields.dppo.objective() if fields.dppo else DPPO()
    advantages = logprobs.new_tensor(0.0 if fields.advantages is None else fields.advantages).expand_as(logprobs)
    tokens = logprobs, logprobs.new_tensor(fields.sampler_logprobs), advantages
    reply: dict[str, Any] = {"drift": drift_stats(*tokens, dppo=dppo).to_dict()}
    if fields.advantages is not None:
        reply["dppo_mask"] = dppo_mask(*tokens, objective=dppo).tolist()
        reply["loss"] = policy_loss(*tokens, objective=dppo).loss.item()
        if not math.isfinite(reply["loss"]):
            raise BadRequest(f"{rollout.prefix}advantages are too large for this ratio_cap: the loss overflows float32")
    return reply
