"""What a backend receives and returns. Arguments arrive validated, and no backend knows of autograd."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from rlkernels.backends.rollout_interface import RolloutBackend
from rlkernels.backends.tree_interface import TreeBackend
from rlkernels.backends.vocab_interface import VocabBackend
from rlkernels.objectives import Rule

# A sum folds each run of this many positions in halves, then adds the runs from left to right.
SUM_BLOCK = 1024
LOG_RATIO_LIMIT = 20.0
# k1 and k2 take no exponential, so their limit has only to keep a square finite.
LINEAR_KL_LIMIT = 1e4
BINARY_KL_EPSILON = 1e-8

# Hyperparameters: floats in an eager call, and under torch.compile a contiguous float64 vector on the inputs' device.
# Both give the same bits. No GPU's backend reads the vector on the host, so a CUDA graph follows its values.
Numbers = Sequence[float] | Tensor


class Reduction(NamedTuple):
    per_token: bool = False  # return the terms themselves
    mean_within_sequence: bool = False
    divide_by: str = "one"  # or the count of live "tokens", or of "sequences" that have one


REDUCTIONS = {
    "token-mean": Reduction(divide_by="tokens"),
    "token-sum": Reduction(),
    "seq-mean-token-mean": Reduction(mean_within_sequence=True, divide_by="sequences"),
    "seq-mean-token-sum": Reduction(divide_by="sequences"),
    "none": Reduction(per_token=True),
}


class Tokens(NamedTuple):
    """Two-dimensional inputs of any strides: `[B, T]`, or `[1, N]` when packed. One value a sequence is `[B, 1]`."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor | None = None
    weights: Tensor | None = None
    divergence: Tensor | None = None
    ref_logprobs: Tensor | None = None
    cu_seqlens: Tensor | None = None
    inputs: tuple[Tensor, ...] = ()  # a custom objective's


class LossSpec(NamedTuple):
    objective: Rule
    kl_penalty: Rule | None
    reduction: Reduction
    normalizer: float | Tensor | None  # a tensor is 0-d, on the inputs' device


class LossOutput(NamedTuple):
    loss: Tensor  # 0-d, or contiguous in the shape of `logprobs`
    gradient: Tensor | None  # contiguous; of the loss before it is divided by `denominator`
    denominator: Tensor | None  # with `gradient`: 0-d float64; inf for a count of zero and NaN for an invalid one
    totals: Tensor  # LOSS_FIELDS


def check_cu_seqlens(cu_seqlens: Tensor, n_tokens: int) -> None:
    """Reads the values, so on a GPU it would sync."""
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != n_tokens or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ValueError(f"cu_seqlens must start at 0, never decrease and end at the number of tokens ({n_tokens})")


class TokenBackend(Protocol):
    """The per-token ops. Every result has the same bits on every backend."""

    def policy_loss(self, tokens: Tokens, spec: LossSpec, with_gradient: bool) -> LossOutput: ...

    def scale_gradient(self, gradient: Tensor, upstream: Tensor, denominator: Tensor, out: Tensor) -> None:
        """out = gradient · (upstream / denominator), and 0 wherever `gradient` is 0. `out` may be `gradient`.

        `upstream` is 0-d, or has one value a token; only the first can meet a valid denominator other than 1.
        """

    def dppo_mask(self, tokens: Tokens, dppo: Rule) -> Tensor: ...

    def drift_scan(self, tokens: Tokens, dppo: Rule, ppo: Rule) -> tuple[Tensor, Tensor]:
        """DRIFT_FIELDS, and a flat |p − q| that is +inf for tokens that do not count.

        `tokens.divergence` decides which tokens DPPO blocks; the other statistics are of |p − q| all the same.
        On a GPU, invalid `cu_seqlens` make `n_loss_tokens` NaN.
        """

    def order_statistics(self, magnitudes: Sequence[Tensor], totals: Tensor, quantiles: Numbers) -> Tensor:
        """For each quantile, the magnitudes at the floor and the ceiling of its rank, in float64; 0 without tokens."""


class Backend(TokenBackend, RolloutBackend, VocabBackend, TreeBackend, Protocol):
    """What each of the three backend modules provides."""
