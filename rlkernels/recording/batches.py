"""Reads a saved batch: an .npz file of `current_lp`, `sampler_lp`, `adv` and `mask`."""

import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkernels._files.errors import InputError
from rlkernels._files.npz_files import Array, read_arrays, read_shapes
from rlkernels.ops.tokens.inputs import gather_tokens

KEYS = ("current_lp", "sampler_lp", "adv", "mask")
DIVERGENCE_KEY = "dppo_divergence"
MAX_TOKENS = 2**28
_ARRAYS = {
    "current_lp": Array("f", "floating-point numbers"),
    "sampler_lp": Array("f", "floating-point numbers"),
    "adv": Array("biuf", "real numbers"),
    "mask": Array("biufc", "numbers"),
}
_DIVERGENCE = {DIVERGENCE_KEY: Array("f", "floating-point numbers", required=False)}


class Batch(NamedTuple):
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor


def load_batch(path: Path) -> Batch:
    """Never unpickles, and refuses an array of more than MAX_TOKENS values before it reads one."""
    batch = Batch(*(_as_tensor(key, array) for key, array in read_arrays(path, _ARRAYS, MAX_TOKENS).items()))
    try:
        gather_tokens(*batch)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {_with_file_keys(str(error))}") from error
    return batch


def load_divergence(path: Path, batch: Batch) -> Tensor | None:
    """What DPPO compared with δ at each token of the file's `batch`, if the run gave its own divergence."""
    if (array := read_arrays(path, _DIVERGENCE, MAX_TOKENS).get(DIVERGENCE_KEY)) is None:
        return None
    if array.shape != batch.logprobs.shape:
        expected = list(batch.logprobs.shape)
        raise InputError(
            f"{path}: {DIVERGENCE_KEY} must have the shape of current_lp, {expected}; got {list(array.shape)}"
        )
    return _as_tensor(DIVERGENCE_KEY, array)


def count_positions(path: Path) -> int:
    """The batch's tokens, padding included, from the headers alone."""
    return max(map(math.prod, read_shapes(path, _ARRAYS, MAX_TOKENS).values()))


def _as_tensor(key: str, array: NDArray[Any]) -> Tensor:
    if key == "mask":
        return torch.from_numpy(array.astype(bool, copy=False))
    # torch lacks wide unsigned integers and extended precision, and reads native byte order only.
    supported = array.dtype.kind != "u" and array.dtype.char != "g"
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=") if supported else np.float64, copy=False))


def _with_file_keys(message: str) -> str:
    for argument, key in (("old_logprobs", "sampler_lp"), ("logprobs", "current_lp"), ("advantages", "adv")):
        message = message.replace(argument, key)
    return message


# The first release pickled a recorder's batches under this name.
sys.modules["rlkernels.diagnostics.batches"] = sys.modules[__name__]
