"""`gae`."""

from typing import NamedTuple

from torch import Tensor

from rlkernels import backends
from rlkernels._checks import check_number
from rlkernels.backends.rollout_interface import Advantages, Episodes
from rlkernels.ops.arguments import REAL_DTYPES, result_dtype
from rlkernels.ops.registration import Op
from rlkernels.ops.tokens.inputs import TokenLayout


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> Advantages:
    """Generalized advantage estimation (arXiv 1506.02438): the advantages, and the returns for the critic to learn.

    From a sequence's last live token to its first, A = reward + γ·V′ − V + γλ·A′, and the return is A + V. V′ and A′
    belong to the next live token, and are 0 after the last. So a NaN reaches the earlier tokens of its own sequence.

    Both results are 0 under the mask and carry no gradient. They are float32, or float64 for float64 values. The
    advantages are not whitened, and in float32 they equal verl's before its whitening.

    Sequences run side by side, but each is taken one token after another, so that padding and packing change no bit.
    One very long sequence therefore gets no parallelism.

    Args:
        rewards: one a token, in the shape of `values`.
        values: the critic's, as `[B, T]` or `[N]`. Sequences packed by `cu_seqlens` are `[N]` or `[1, N]`.
        mask: non-zero where a token is live. The others are stepped over, with their rewards, and take no discount.
        gamma: the discount for each live token, from 0 to 1.
        lam: the weight of later errors, from 0 (one step) to 1 (the whole return).
        cu_seqlens: `[sequences + 1]` offsets into packed tokens.
        backend: `cpu`, `triton` or `reference`; by default the fastest for the device.
    """
    layout = TokenLayout("values", values, cu_seqlens)
    episodes = Episodes(
        layout.values,
        layout.rows("rewards", rewards, REAL_DTYPES),
        None if mask is None else layout.rows("mask", mask, REAL_DTYPES),
        layout.cu_seqlens,
    )
    check_number("gamma", gamma, or_equal=True, at_most=1)
    check_number("lam", lam, or_equal=True, at_most=1)
    advantages, returns = _gae_op(episodes, _Options((gamma, lam), backend))
    return Advantages(advantages.view(values.shape), returns.view(values.shape))


class _Options(NamedTuple):
    gamma_and_lam: tuple[float, ...] | Tensor
    backend: str | None


def _estimate(episodes: Episodes, options: _Options) -> Advantages:
    # Either way, γ·λ is a product of float64 values.
    if isinstance(options.gamma_and_lam, Tensor):
        discounts: tuple[float, ...] | Tensor = options.gamma_and_lam.cumprod(0)
    else:
        gamma, lam = map(float, options.gamma_and_lam)
        discounts = gamma, gamma * lam
    return backends.select(options.backend, episodes.estimates).gae(episodes, discounts)


def _fake(episodes: Episodes, options: _Options) -> Advantages:
    like = episodes.estimates
    return Advantages(*(like.new_empty(like.shape, dtype=result_dtype(like)) for _ in Advantages._fields))


_gae_op = Op("gae", _estimate, _fake)
