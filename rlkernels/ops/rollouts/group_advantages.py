"""`group_advantages`."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from rlkernels._checks import check_choice, check_number
from rlkernels.ops.arguments import INDEX_DTYPES, REAL_DTYPES, check_tensor, result_dtype


def group_advantages(
    rewards: Tensor,
    group_ids: Tensor | Iterable[Hashable],
    *,
    baseline: str = "mean",
    scale: str = "group",
    eps: float = 1e-6,
) -> Tensor:
    """Each rollout's reward against those of the other rollouts of its prompt. The result carries no gradient.

    The defaults are GRPO's (arXiv 2402.03300). A group of equal rewards, a group of one and a NaN reward get exactly 0,
    and a NaN is left out of every mean and standard deviation. verl differs for a group of one, whose reward it keeps.

    This is plain torch in float64. With a tensor of ids, it never waits for a GPU.

    Args:
        rewards: `[B]`, one a rollout.
        group_ids: equal for the rollouts of one prompt, in any order: an integer tensor, or labels such as strings.
        baseline: the `mean` of the group, or `leave-one-out`, that of its other rollouts (arXiv 2402.14740).
        scale: divide by the sample standard deviation of the `group` or of the `batch`, or by `none`, as Dr. GRPO does.
            These are the values of TRL's `scale_rewards`.
        eps: added to that standard deviation. The default is verl's, and TRL's is 1e-4.
    """
    check_tensor("rewards", rewards, REAL_DTYPES)
    if rewards.dim() != 1:
        raise ValueError(f"rewards must have the shape [B], one a rollout; got {list(rewards.shape)}")
    check_choice("baseline", baseline, ("mean", "leave-one-out"))
    check_choice("scale", scale, ("group", "batch", "none"))
    check_number("eps", eps, or_equal=True, finite=True)
    groups, values = _groups(group_ids, rewards), rewards.detach().double()
    scored = ~values.isnan()

    count, deviations, spread = _moments(values, scored, groups)
    if baseline == "leave-one-out":
        deviations = deviations * (count / (count - 1))
    if scale != "none":
        spread = spread if scale == "group" else _moments(values, scored, torch.zeros_like(groups))[2]
        deviations = deviations / (spread + eps)
    # A mean of equal values may be rounded, so they are told by their extremes.
    highest, negated_lowest = (_over(groups, x.where(scored, -torch.inf), "amax") for x in (values, -values))
    return deviations.where(scored & (highest > -negated_lowest), 0).to(result_dtype(rewards))


def _groups(group_ids: Tensor | Iterable[Hashable], rewards: Tensor) -> Tensor:
    """For each rollout, a number below B that its group alone has. Unlike `unique`, this takes no host sync."""
    if not isinstance(group_ids, Tensor):
        if not isinstance(group_ids, Iterable) or isinstance(group_ids, str):
            raise TypeError(f"group_ids must be a tensor or a label for each rollout; got {type(group_ids).__name__}")
        labels = list(group_ids)
        if any(isinstance(label, Tensor) for label in labels):  # they hash by identity
            raise TypeError("group_ids must be one tensor, or labels that are not tensors; got a sequence of tensors")
        numbers = {label: number for number, label in enumerate(labels)}
        group_ids = torch.tensor([numbers[label] for label in labels], dtype=torch.int64, device=rewards.device)
    check_tensor("group_ids", group_ids, INDEX_DTYPES, rewards.device)
    if group_ids.shape != rewards.shape:
        raise ValueError(
            f"group_ids must have the shape of rewards, {list(rewards.shape)}; got {list(group_ids.shape)}"
        )
    return torch.searchsorted(group_ids.sort().values, group_ids.contiguous())


def _over(groups: Tensor, x: Tensor, reduction: str) -> Tensor:
    """For each rollout, the reduction of `x` over its group."""
    return torch.zeros_like(x).scatter_reduce(0, groups, x, reduction, include_self=False)[groups]


def _moments(values: Tensor, scored: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each rollout: its group's size, its distance from the group's mean, and the group's standard deviation."""
    count = _over(groups, scored.double(), "sum")
    deviations = (values - _over(groups, values.where(scored, 0), "sum") / count).where(scored, 0)
    return count, deviations, (_over(groups, deviations.square(), "sum") / (count - 1)).sqrt()
