"""What the ops on given logits share."""

from typing import NamedTuple

from torch import Tensor

from rlkernels.backends.vocab_interface import Transform
from rlkernels.ops.head.sharding import Shard


class LogitsOptions(NamedTuple):
    transform: Transform
    entropy: bool
    in_place: bool
    backend: str | None
    shard: Shard | None = None


def check_rows_are_apart(logits: Tensor) -> None:
    extent = logits.shape[2]
    for stride, size in sorted(zip(logits.stride()[:2], logits.shape[:2], strict=True)):
        if size > 1 and stride < extent and logits.numel():
            raise ValueError("inplace_backward needs logits whose rows do not share memory; got an expanded tensor")
        extent += (size - 1) * stride
