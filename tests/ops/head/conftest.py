import pytest
import torch

from rlkernels.ops.head import products


@pytest.fixture
def float32_output(monkeypatch):
    """torch has `out_dtype` for GPUs only, so each call must reach that overload, and float32 computes it."""

    def with_out_dtype(product):
        def stand_in(*operands, out=None, out_dtype=None, **options):
            if out_dtype is not None:
                assert operands[-1].dtype is operands[-2].dtype and operands[-1].itemsize == 2
                assert out.dtype is out_dtype is torch.float32
                # The check of torch 2.9's `_addmm_dtype_out_cuda`.
                assert products.FULL_OUT_DTYPE or operands[0].dtype is operands[-1].dtype
                assert out.shape == (operands[-2].shape[0], operands[-1].shape[1])
                with pytest.raises(NotImplementedError, match=r"mm\.dtype_out' with arguments from the 'CPU'"):
                    product(*operands, out=out, out_dtype=out_dtype, **options)
                operands = [x.float() for x in operands]
            return product(*operands, out=out, **options)

        return stand_in

    for name in ("has_matrix_instructions", "has_float32_output"):
        monkeypatch.setattr(products, name, lambda *_: True)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, with_out_dtype(getattr(torch, name)))
