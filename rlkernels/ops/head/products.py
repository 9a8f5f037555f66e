"""The matrix products of a language-model head, one tile at a time, in the fastest form that the device has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkernels.ops import torch_private

# Before torch 2.10, `addmm` refuses to add a half-precision product to a float32 sum, and ROCm has no `out_dtype`.
FULL_OUT_DTYPE = torch.__version__ >= "2.10"


class Precision(NamedTuple):
    operands: torch.dtype  # what F.linear would round its inputs to
    logits: torch.dtype


@functools.cache
def has_matrix_instructions(device: torch.device, dtype: torch.dtype) -> bool:
    """Where a CPU lacks them, torch emulates a half-precision product at a sixth of float32's speed or less."""
    if device.type == "cuda":
        return dtype is torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return True
    return torch.backends.mkldnn.is_available() and torch_private.cpu_multiplies(dtype)


def has_float32_output(device: torch.device) -> bool:
    """Whether a half-precision product can keep its float32 accumulator, through `out_dtype`."""
    return device.type == "cuda" and (FULL_OUT_DTYPE or not torch.version.hip)


class Products:
    """Multiplies tiles. Its buffers are reused, so each result lasts until the next call that names its buffer.

    With `rescaled`, float16 gradients arrive scaled up to fill their range, so no product of theirs may be float16.
    """

    def __init__(
        self,
        precision: Precision,
        device: torch.device,
        allocate: Callable[[Sequence[int], torch.dtype, torch.device], Tensor],
        rescaled: bool,
    ) -> None:
        self._precision, self._device, self._allocate = precision, device, allocate
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._float32_output = has_float32_output(device)
        self.sum_dtype = torch.promote_types(precision.operands, torch.float32)
        rescaled = rescaled and precision.operands is torch.float16
        native = (
            precision.operands.itemsize == 2
            and has_matrix_instructions(device, precision.operands)
            and (self._float32_output or (precision.logits is precision.operands and not rescaled))
        )
        # Widening is exact, so both forms multiply the same numbers and add them up in float32.
        self.dtype = precision.operands if native else self.sum_dtype
        self.logits_product_dtype = self.dtype if precision.logits is self.dtype else self.sum_dtype
        self._product_dtype = self.sum_dtype if self._float32_output else self.dtype
        self._adds_in_place = not native or (self._float32_output and FULL_OUT_DTYPE and not rescaled)
        # For each element of a total, the buffer through which `accumulate` otherwise adds to it.
        self.product_bytes = 0 if self._adds_in_place else self._product_dtype.itemsize

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size, key = torch.Size(shape).numel(), (name, dtype)
        if key not in self._buffers or self._buffers[key].numel() < size:
            self._buffers.pop(key, None)  # or both would be held at once
            self._buffers[key] = self._allocate((size,), dtype, self._device)
        return self._buffers[key][:size].view(shape)

    def operand(self, name: str, values: Tensor) -> Tensor:
        """`values` rounded as F.linear would round them, in the dtype of the products."""
        for dtype in (self._precision.operands, self.dtype):
            if values.dtype is not dtype:
                values = self.buffer(name, values.shape, dtype).copy_(values)
        return values

    def conversion_bytes(self, dtype: torch.dtype) -> int:
        """What `operand` takes for an element of `dtype`."""
        rounded = self._precision.operands
        return rounded.itemsize * (dtype is not rounded) + self.dtype.itemsize * (rounded is not self.dtype)

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        shape, dtype = (hidden.shape[0], weight.shape[0]), self.logits_product_dtype
        out = self.buffer("logits", shape, self._precision.logits) if out is None else out
        product = out if out.dtype is dtype else self.buffer("logits", shape, dtype)
        if dtype is not self.dtype:
            torch.mm(hidden, weight.T, out_dtype=dtype, out=product)
            if bias is not None:
                product += bias
        elif bias is None:
            torch.mm(hidden, weight.T, out=product)
        else:
            torch.addmm(bias, hidden, weight.T, out=product)
        return out if product is out else out.copy_(product)

    def gradient_buffer(self, logits: Tensor) -> Tensor:
        """Where the gradient of `logits` goes: their own memory, or that of the product that they were rounded from."""
        return logits if logits.dtype is self.dtype else self.buffer("logits", logits.shape, self.dtype)

    def dtype_of_sum(self, result: torch.dtype, n_terms: int) -> torch.dtype:
        """A gradient is added up in its own dtype if that rounds no more often than a float32 sum would.

        A GPU's half-precision product may reduce its parts in half precision, so there it never is.
        """
        rounded_anyway = n_terms == 1 and result is self.dtype and not self._float32_output
        return result if rounded_anyway else self.sum_dtype

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor, first: bool, factor: Tensor | None = None) -> None:
        """total += left @ right, in the dtype of `total`. The `first` product ignores what `total` held.

        `factor` multiplies a product of float16 operands that were `rescaled`.
        """
        if total.dtype is self.dtype or self._adds_in_place:
            torch.addmm(total, left, right, beta=0 if first else 1, out=total, **self._out_dtype(total))
            return
        product = self.buffer("product", total.shape, self._product_dtype)
        torch.mm(left, right, out=product, **self._out_dtype(product))
        if factor is None:
            (total.copy_ if first else total.add_)(product)
        elif first:
            torch.mul(product, factor, out=total)
        else:
            total.addcmul_(product, factor)

    def _out_dtype(self, out: Tensor) -> dict[str, Any]:
        return {} if out.dtype is self.dtype else {"out_dtype": out.dtype}
