"""`model_logprobs`, and the two functions under it that the trainers use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkernels._checks import checked_count
from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.models import calls, wrappers
from rlkernels.models.batch import check_ids, check_ids_per_token
from rlkernels.models.head import Head
from rlkernels.models.planning import Savings, plan
from rlkernels.ops.arguments import REAL_DTYPES, check_tensor
from rlkernels.ops.head.linear_logprobs import linear_logprobs
from rlkernels.ops.head.token_logprobs import token_logprobs
from rlkernels.results import TokenScores


def model_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    extra_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    needs_gradient: Tensor | None = None,
    float32_head: bool = False,
    savings: bool = True,
    scratch_bytes: int | None = None,
    backend: str | None = None,
    **model_inputs: Any,
) -> TokenScores:
    """The log-probs that the model's own forward gives on each unpadded sequence, with each distinct token run once.

    Every result has the shape of `input_ids`: position t is about token t, given the tokens before it. Positions that
    are not scored hold 0. You may score other batches before the backward.

    The first call tries each saving against the model's own forward, which changes neither the model nor the random
    state. The trial is repeated when the model's modules, training mode or dropout change. The logger
    `rlkernels.integrations.transformers` reports the chosen path once, at INFO if no saving was lost. Versions of
    Transformers whose attention registry has no `get_interface`, such as 4.51, get a padded batch.

    The model keeps no patch. The trial wraps Transformers' registries of attention functions and masks for the rest of
    the process, and the wrappers pass every ordinary call on unchanged. On a GPU, the host waits once to plan the
    batch, and once in each forward to verify what the model does to its logits.

    Args:
        model: a causal or vision-language model, with the wrappers that you would call it through.
        input_ids: `[B, T]`, with one sequence in each row. The ids under the padding may be anything.
        attention_mask: non-zero at real tokens. Padding may be on either side.
        mask: non-zero at the tokens to score; by default every real token but a sequence's first. It is an error to
            score padding, or a first token, which nothing predicts.
        temperature: a number, one value a token, or one a sequence as `[B, 1]`.
        entropy: also return the entropy at each position.
        extra_ids: `[B, T, K]` more ids to score at each position.
        support_ids: `[B, T, K]`, padded with −100. The softmax is over these ids and the token itself.
        needs_gradient: `[B]`. Where it is 0 the sequence runs without a graph, and its results are constants. Such
            sequences get a forward of their own, unless repeating a shared prefix would cost more than their backward.
        float32_head: multiply by the head in float32, whatever the model's dtype and autocast.
        savings: False runs one padded batch with a graph.
        scratch_bytes: bounds the head's tiles, as in `linear_logprobs`.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.
        model_inputs: go to the model, such as `pixel_values`. With any of them the batch stays padded. One with an
            entry for each token has the layout of `input_ids`. A name that the model does not know is an error, and so
            is one that could have no effect, such as `output_hidden_states`.
    """
    wrappers.check_keywords(model, model_inputs)
    return score_batch(
        model,
        input_ids,
        attention_mask,
        mask,
        model_inputs,
        needs_gradient=needs_gradient,
        savings=savings,
        float32_head=float32_head,
        temperature=temperature,
        entropy=entropy,
        extra_ids=extra_ids,
        support_ids=support_ids,
        scratch_bytes=scratch_bytes,
        backend=backend,
    )[0]


@wrappers.not_traced
def score_batch(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    model_inputs: dict[str, Any],
    *,
    router_loss: bool = False,
    needs_gradient: Tensor | None = None,
    savings: bool | Savings = True,
    float32_head: bool = False,
    **options: Any,
) -> tuple[TokenScores, Tensor | None]:
    """`model_logprobs`, and with `router_loss` the routers' load-balancing loss over all real tokens."""
    check_ids(input_ids)
    scorer = RowScorer(input_ids, options)
    with calls.exclusive(model):
        planned = plan(model, input_ids, attention_mask, mask, model_inputs, needs_gradient, savings, router_loss)
        scores, outcome = scorer.run(model, planned, float32_head)
    if needs_gradient is not None and scores.logprobs.requires_grad:
        scores = TokenScores._make(None if x is None else _constant_unless(needs_gradient, x) for x in scores)
    return scores, balancing_loss(model, outcome.router_logits, input_ids.device) if router_loss else None


@wrappers.not_traced
def score_outputs(
    model: nn.Module, model_inputs: dict[str, Any], token_ids: Tensor, *, float32_head: bool = False, **options: Any
) -> tuple[TokenScores, Any]:
    """The head alone, for a host that lays its batch out itself: the model gets `model_inputs` as they are.

    `token_ids` holds the token that each position predicts, or −100. Also returns the model's output, whose `logits`
    are not to be used.
    """
    check_ids(token_ids)
    scored = (token_ids.flatten() != IGNORED_ID).nonzero()[:, 0]
    call = calls.Call(model_inputs, token_ids.shape, scored, scored)
    with calls.exclusive(model):
        scores, outcome = RowScorer(token_ids, options).run(model, [call], float32_head)
    return scores, outcome.last_output


def balancing_loss(model: nn.Module, router_logits: tuple[Tensor, ...], device: torch.device) -> Tensor:
    if not router_logits:  # a dense member of a mixture-of-experts family
        return torch.zeros((), device=device)
    if not len(router_logits[0]):
        return router_logits[0].sum().to(device)
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    top_k = wrappers.causal_lm(model).config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, router_logits[0].shape[-1], top_k).to(device)


def _constant_unless(needs_gradient: Tensor, values: Tensor) -> Tensor:
    """Otherwise the head's weight would get a gradient from a sequence whose backbone gets none."""
    return torch.where(needs_gradient.bool().view(-1, *[1] * (values.dim() - 1)), values, values.detach())


class RowScorer:
    """Scores rows of hidden states or logits, each with the token and the options of its place in the batch."""

    def __init__(self, token_ids: Tensor, options: dict[str, Any]) -> None:
        self._shape, self._device = token_ids.shape, token_ids.device
        self._options = dict(options)
        self._scratch_bytes = self._options.pop("scratch_bytes", None)
        if self._scratch_bytes is not None:  # a head that is scored from its own logits never reads it
            checked_count("scratch_bytes", self._scratch_bytes, 1, 2**63 - 1)
        self._per_token = {"token_ids": token_ids}
        if isinstance(temperature := options.get("temperature"), Tensor) and temperature.dim():
            check_tensor("temperature", temperature, REAL_DTYPES, self._device)
            if temperature.shape not in (self._shape, (len(token_ids), 1)):
                raise ValueError(
                    f"temperature must have the shape of input_ids, {list(self._shape)}, or one value a sequence as "
                    f"[B, 1]; got {list(temperature.shape)}"
                )
            self._per_token["temperature"] = temperature.expand(self._shape)
        for name in ("extra_ids", "support_ids"):
            if (ids := options.get(name)) is not None:
                check_ids_per_token(name, ids, token_ids)
                self._per_token[name] = ids

    def run(
        self, model: nn.Module, planned: Sequence[calls.Call], float32_head: bool
    ) -> tuple[TokenScores, calls.Outcome]:
        targets = calls.all_targets(planned)

        def from_hidden(hidden: Tensor, head: Head) -> TokenScores:
            options = self._at(targets, hidden.device) | head.options
            return linear_logprobs(hidden, head.weight, **options, scratch_bytes=self._scratch_bytes)

        outcome = calls.run(model, planned, from_hidden, self.from_logits, float32_head)
        return self.in_batch(outcome.results, targets), outcome

    def from_logits(self, logits: Tensor, targets: Tensor) -> TokenScores:
        return token_logprobs(logits, **self._at(targets, logits.device))

    def in_batch(self, results: Sequence[Sequence[Tensor | None]], targets: Tensor) -> TokenScores:
        fields: Any = zip(*results, strict=True)
        joined = (None if parts[0] is None else torch.cat(parts).to(self._device) for parts in fields)
        return TokenScores._make(None if rows is None else scatter(rows, targets, self._shape) for rows in joined)

    def _at(self, targets: Tensor, device: torch.device) -> dict[str, Any]:
        rows = {name: values.flatten(0, 1)[targets].to(device) for name, values in self._per_token.items()}
        return self._options | rows


def scatter(rows: Tensor, targets: Tensor, shape: torch.Size) -> Tensor:
    """`rows` at the flat indices `targets` of a batch of zeros."""
    targets = targets.to(rows.device)
    return rows.new_zeros((*shape, *rows.shape[1:])).index_put_((targets // shape[1], targets % shape[1]), rows)
