from collections.abc import Sequence
from typing import Any, TypeAlias

from rlkernels.backends.interface import Reduction
from rlkernels.backends.vocab_interface import Transform
from rlkernels.objectives import Rule

_Capsule: TypeAlias = Any  # from torch.utils.dlpack.to_dlpack
_Tokens: TypeAlias = Sequence[_Capsule | None]
_Tile: TypeAlias = tuple[_Capsule, _Capsule, int]

def instruction_sets() -> list[str]: ...
def advise_huge_pages(tensor: _Capsule, /) -> None: ...
def policy_loss(
    inputs: _Tokens,
    objective: Rule,
    kl_penalty: Rule | None,
    reduction: Reduction,
    normalizer: float | None,
    loss: _Capsule,
    gradient: _Capsule | None,
    denominator: _Capsule,
    totals: _Capsule,
    isa: str,
    threads: int,
    /,
) -> None: ...
def scale_gradient(
    gradient: _Capsule, upstream: _Capsule, denominator: _Capsule, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def dppo_mask(inputs: _Tokens, dppo: Rule, keep: _Capsule, isa: str, threads: int, /) -> None: ...
def drift_scan(
    inputs: _Tokens, dppo: Rule, ppo: Rule, totals: _Capsule, magnitudes: _Capsule, isa: str, threads: int, /
) -> None: ...
def order_statistics(
    magnitudes: Sequence[_Capsule], totals: _Capsule, quantiles: Sequence[float], out: _Capsule, threads: int, /
) -> None: ...
def scan_logits(
    tile: _Tile, transform: Transform, with_moment: bool, partial: _Capsule, picked: _Capsule, isa: str, threads: int, /
) -> None: ...
def merge_partials(
    inputs: Sequence[_Capsule], vocab_size: int, gain: float, outputs: Sequence[_Capsule], threads: int, /
) -> None: ...
def logits_gradient(
    tile: _Tile, transform: Transform, rows: Sequence[_Capsule], out: _Capsule, isa: str, threads: int, /
) -> None: ...
def topk_divergence(
    logprobs: _Capsule, old_logprobs: _Capsule, kl: bool, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def exact_exp(x: _Capsule, out: _Capsule, isa: str, threads: int, /) -> None: ...
def exact_log(x: _Capsule, out: _Capsule, isa: str, threads: int, /) -> None: ...
