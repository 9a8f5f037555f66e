"""`model_policy_loss`."""

import inspect
from typing import Any

from torch import Tensor, nn

from rlkernels._checks import check_flag, check_number
from rlkernels.models import calls, wrappers
from rlkernels.models.batch import check_ids, check_ids_per_token, check_per_token
from rlkernels.models.head import Head
from rlkernels.models.planning import plan
from rlkernels.models.scoring import RowScorer, balancing_loss, scatter
from rlkernels.objectives import Objective
from rlkernels.ops.arguments import check_instance
from rlkernels.ops.head.linear_logprobs import linear_logprobs
from rlkernels.ops.head.linear_policy_loss import linear_policy_loss
from rlkernels.ops.head.loss import LossOptions, check_options, loss_of_scores
from rlkernels.ops.head.scoring import check_id_range, gather_ids
from rlkernels.ops.tokens.inputs import read_by
from rlkernels.results import ScoredLoss, TokenScores

_OPTIONS = inspect.signature(linear_policy_loss).parameters.keys()
_OF_SCORING = inspect.signature(linear_logprobs).parameters.keys()
_FROM_THE_MODEL = ("hidden", "weight", "token_ids", "bias", "logit_scale", "softcap", "logits_dtype", "group")
_NOT_FOR_A_MODEL = (*_FROM_THE_MODEL, "cu_seqlens", "sync_free", "inplace_backward")


@wrappers.not_traced
def model_policy_loss(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    *,
    objective: Objective,
    entropy_coef: float = 0.0,
    router_loss_coef: float = 0.0,
    float32_head: bool = False,
    savings: bool = True,
    **keywords: Any,
) -> ScoredLoss:
    """`policy_loss` of `model_logprobs`, with no backward for the sequences that cannot have a gradient.

        loss, stats, scores = model_policy_loss(
            model, input_ids, attention_mask, old_logprobs, advantages, mask, objective=rk.DPPO()
        )

    Per-token inputs and results have the shape of `input_ids`: position t is about token t. `scores` covers every
    scored token and carries no gradient. If no sequence has a gradient, the backward still reaches every parameter,
    with zeros, so that ranks stay in step.

    Args:
        old_logprobs: those of the policy that sampled the tokens. With `Reinforce` it may be None.
        advantages: one for each token, or one for each sequence.
        mask: non-zero at the tokens to train on.
        objective: `DPPO()`, `PPO()` or another objective, such as one from `custom_objective`.
        entropy_coef: subtracts this times the entropy, which is reduced and normalised as the loss is.
        router_loss_coef: adds this times the load-balancing loss of a mixture of experts, over all real tokens.
        keywords: the options of `linear_policy_loss` that describe neither the head nor a packed batch, such as
            `reduction`, `normalizer`, `kl_penalty` and `temperature`. Any other keyword goes to the model.

    The other arguments are those of `model_logprobs`.
    """
    if name := min(keywords.keys() & _NOT_FOR_A_MODEL, default=None):
        raise TypeError(
            f"{name} is not an option of model_policy_loss, which takes the head and the layout as they are"
        )
    model_inputs = {name: value for name, value in keywords.items() if name not in _OPTIONS}
    wrappers.check_keywords(model, model_inputs)
    check_instance("objective", objective, Objective, "DPPO()")
    check_number("entropy_coef", entropy_coef, or_equal=True, finite=True)
    check_number("router_loss_coef", router_loss_coef, or_equal=True, finite=True)
    check_flag("entropy", keywords.get("entropy", False))
    options = {name: keywords[name] for name in keywords.keys() & _OPTIONS}
    options |= {"token_ids": input_ids, "old_logprobs": old_logprobs, "advantages": advantages, "mask": mask}
    options |= {"objective": objective, "entropy_coef": entropy_coef}
    _check_shapes(input_ids, options)
    scorer = RowScorer(input_ids, _scoring_options(options))

    needs_gradient = None
    if objective._needs_advantage() and options.get("kl_penalty") is None and not entropy_coef:
        has_advantage = (advantages if advantages.dim() == 2 else advantages[:, None]) != 0
        needs_gradient = (has_advantage & mask.bool()).any(1)

    def from_hidden(rows: Tensor, head: Head) -> ScoredLoss:
        hidden = scatter(rows, targets, input_ids.shape)
        return linear_policy_loss(hidden, head.weight, **_on(hidden, options), **head.options)

    def from_logits(logits: Tensor, targets: Tensor) -> TokenScores:
        if (top_ids := options.get("top_ids")) is not None:  # the scorer would call them extra_ids
            ids = gather_ids("input_ids", input_ids[..., None], input_ids, mask, top_ids)
            check_id_range(ids, logits.shape[-1], "top_ids")
        return scorer.from_logits(logits, targets)

    with calls.exclusive(model):
        with_routers = router_loss_coef > 0
        planned = plan(model, input_ids, attention_mask, mask, model_inputs, needs_gradient, savings, with_routers)
        targets = calls.all_targets(planned)
        outcome = calls.run(model, planned, from_hidden, from_logits, float32_head)
    if outcome.is_from_hidden:
        loss, stats, scores = outcome.results[0]
    else:
        scores = scorer.in_batch(outcome.results, targets)
        loss_options = LossOptions(**{name: options[name] for name in options.keys() & set(LossOptions._fields)})
        check_options(loss_options, options.get("extra_ids"))
        loss, stats = loss_of_scores(scores, input_ids, mask, loss_options, options.get("backend"))
    if with_routers:
        if loss.dim():
            raise ValueError("router_loss_coef adds one number to the loss, and reduction='none' has none to add it to")
        if not outcome.router_logits:
            name = type(wrappers.causal_lm(model)).__name__
            raise ValueError(f"router_loss_coef must be 0 for {name}, which returns no router_logits")
        loss = loss + router_loss_coef * balancing_loss(model, outcome.router_logits, loss.device)
    scores = TokenScores._make(None if x is None else x.detach().to(input_ids.device) for x in scores)
    return ScoredLoss(loss.to(input_ids.device), stats, scores)


def _check_shapes(input_ids: Tensor, options: dict[str, Any]) -> None:
    """Before the model runs, and in the caller's words."""
    check_ids(input_ids)
    check_per_token("mask", options["mask"], input_ids)
    check_per_token("advantages", options["advantages"], input_ids, or_per_sequence=True)
    for name in ("old_logprobs", "ref_logprobs", "divergence", "weights"):
        if options.get(name) is not None:
            check_per_token(name, options[name], input_ids, or_per_sequence=name == "weights")
    if options.get("top_ids") is not None:
        check_ids_per_token("top_ids", options["top_ids"], input_ids)
    for name, values in read_by(options["objective"], options.get("inputs")).items():
        check_per_token(f"inputs[{name!r}]", values, input_ids, or_per_sequence=True)


def _scoring_options(options: dict[str, Any]) -> dict[str, Any]:
    """What `model_logprobs` would have to be asked for."""
    scoring = {name: options[name] for name in options.keys() & _OF_SCORING - {"token_ids", "mask"}}
    if options["entropy_coef"] > 0:
        scoring["entropy"] = True
    if options.get("top_ids") is not None:
        scoring["extra_ids"] = options["top_ids"]
    return scoring


def _on(like: Tensor, value: Any) -> Any:
    """A model that is spread over devices has its head on another than its inputs."""
    if isinstance(value, dict):
        return {name: _on(like, item) for name, item in value.items()}
    return value.to(like.device) if isinstance(value, Tensor) and not (value.is_cpu and value.dim() == 0) else value
