from collections.abc import Sequence
from typing import Any, TypeAlias

from rlkernels.backends.cpu_program import Routine
from rlkernels.backends.interface import Reduction

_Capsule: TypeAlias = Any  # from torch.utils.dlpack.to_dlpack
_Batch: TypeAlias = Sequence[object]  # the inputs, the mask and cu_seqlens
_Rule: TypeAlias = tuple[str, Sequence[float], bool]
_Transform: TypeAlias = tuple[float | _Capsule, float | None]
_Operand: TypeAlias = tuple[_Capsule, _Capsule]
_Softmaxes: TypeAlias = Sequence[Sequence[_Capsule]]  # the logits and the constants of each policy
_Tile: TypeAlias = tuple[_Capsule, _Capsule, int]

class Program:
    def __init__(
        self, n_inputs: int, n_parameters: int, constants: Sequence[float], routines: Sequence[Routine], /
    ) -> None: ...

def instruction_sets() -> list[str]: ...
def advise_huge_pages(tensor: _Capsule, /) -> None: ...
def policy_inputs() -> list[str]: ...
def policy_loss(
    batch: _Batch,
    objective: _Rule,
    program: Program | None,
    kl_penalty: _Rule | None,
    reduction: Reduction,
    normalizer: float | None,
    loss: _Capsule,
    gradient: _Capsule | None,
    denominator: _Capsule | None,
    totals: _Capsule,
    isa: str,
    threads: int,
    /,
) -> None: ...
def scale_gradient(
    gradient: _Capsule, upstream: _Capsule, denominator: _Capsule, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def dppo_mask(batch: _Batch, dppo: _Rule, keep: _Capsule, isa: str, threads: int, /) -> None: ...
def drift_scan(
    batch: _Batch, dppo: _Rule, ppo: _Rule, totals: _Capsule, magnitudes: _Capsule, isa: str, threads: int, /
) -> None: ...
def rollout_correction(
    batch: _Batch,
    level: str,
    measure: str,
    action: str,
    bounds: Sequence[float],
    weights: _Capsule,
    mask: _Capsule,
    totals: _Capsule,
    isa: str,
    threads: int,
    /,
) -> None: ...
def gae(
    batch: _Batch, discounts: Sequence[float], advantages: _Capsule, returns: _Capsule, isa: str, threads: int, /
) -> None: ...
def order_statistics(
    magnitudes: Sequence[_Capsule], totals: _Capsule, quantiles: Sequence[float], out: _Capsule, threads: int, /
) -> None: ...
def scan_logits(
    tile: _Tile,
    transform: _Transform,
    with_moment: bool,
    partial: _Capsule,
    picked: _Capsule,
    isa: str,
    threads: int,
    /,
) -> None: ...
def merge_partials(
    inputs: Sequence[_Capsule],
    vocab_size: int,
    inv_temperature: float | _Capsule,
    outputs: Sequence[_Capsule],
    threads: int,
    /,
) -> None: ...
def logits_gradient(
    tile: _Tile, transform: _Transform, rows: Sequence[_Capsule], out: _Capsule, isa: str, threads: int, /
) -> None: ...
def divergence_sums(
    softmaxes: _Softmaxes, metric: str, beta: float, sums: _Capsule, isa: str, threads: int, /
) -> None: ...
def divergence_gradient(
    softmaxes: _Softmaxes, metric: str, beta: float, upstream: _Capsule, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def gathered_products(
    hidden: _Operand, first_row: int, weight: _Operand, columns: _Capsule, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def weighted_sums(
    source: _Operand, terms: Sequence[_Capsule], add: bool, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def topk_divergence(
    logprobs: _Capsule, old_logprobs: _Capsule, kl: bool, out: _Capsule, isa: str, threads: int, /
) -> None: ...
def tree_attention(
    inputs: Sequence[_Capsule],
    sinks: _Capsule | None,
    links: Sequence[_Capsule],
    spec: tuple[float, float | None, int | None],
    output: _Capsule,
    logsumexp: _Capsule,
    isa: str,
    threads: int,
    /,
) -> None: ...
def tree_attention_backward(
    inputs: Sequence[_Capsule],
    links: Sequence[_Capsule],
    spec: tuple[float, float | None, int | None],
    output: _Capsule,
    logsumexp: _Capsule,
    upstream: _Capsule,
    sums: Sequence[_Capsule],
    delta: _Capsule,
    isa: str,
    threads: int,
    /,
) -> None: ...
def exact_exp(x: _Capsule, out: _Capsule, isa: str, threads: int, /) -> None: ...
def exact_log(x: _Capsule, out: _Capsule, isa: str, threads: int, /) -> None: ...
