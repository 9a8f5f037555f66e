"""What reaches torch's FlashAttention. tests/gpu/test_tree_attention.py checks its results on a card."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlkernels.ops.tree.varlen import has_varlen_attention, varlen_attention


class AttentionCalls(TorchDispatchMode):
    """The arguments of each attention op, by the names in its schema."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "attention" in function.name():
            names = (argument.name for argument in function._schema.arguments)
            self.calls[function.name()] = dict(zip(names, args, strict=False), **kwargs)
        return function(*args, **(kwargs or {}))


def heads(width=64, value_width=64, dtype=torch.bfloat16, device="cuda"):
    shapes = (10, 8, width), (10, 2, width), (10, 2, value_width)
    return [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]


@pytest.mark.parametrize(
    ("longest", "window", "bound", "sides"),
    [
        (7, None, 7, (None, None)),
        (7, 7, 7, (None, None)),
        (7, 6, 7, (5, 0)),
        (7, 1, 7, (0, 0)),
        (1, 4, 2, (None, None)),
    ],
)
def test_both_passes_go_to_flash_attention_with_the_same_mask(longest, window, bound, sides):
    leaves = [tensor.requires_grad_() for tensor in heads(device="meta")]
    with AttentionCalls() as seen:
        out = varlen_attention(
            *leaves, torch.empty(3, dtype=torch.int64, device="meta"), longest, scale=0.5, window=window
        )
        gradients = torch.autograd.grad(out, leaves, torch.empty_like(out))
    assert [tensor.shape for tensor in (out, *gradients)] == [tensor.shape for tensor in (leaves[0], *leaves)]
    assert list(seen.calls) == ["aten::_flash_attention_forward", "aten::_flash_attention_backward"]
    for call in seen.calls.values():
        assert (call["is_causal"], call["dropout_p"], call["scale"]) == (True, 0, 0.5)
        assert (call["max_q"], call["max_k"]) == (bound, bound)
        assert (call.get("window_size_left"), call.get("window_size_right")) == sides
        assert call["cum_seq_q"].dtype == call["cum_seq_k"].dtype == torch.int32


def test_cuda_tensors_go_in_without_a_copy_or_a_read():
    with FakeTensorMode():
        tensors, offsets = heads(), torch.empty(3, dtype=torch.int32, device="cuda")
        with AttentionCalls() as seen:
            out = varlen_attention(*tensors, offsets, 7, scale=None, window=None)
    (call,) = seen.calls.values()
    received = call["query"], call["key"], call["value"], call["cum_seq_q"]
    assert list(map(id, received)) == list(map(id, (*tensors, offsets)))
    assert (out.shape, out.dtype, out.device.type) == ((10, 8, 64), torch.bfloat16, "cuda")


@pytest.fixture
def asked(monkeypatch):
    """The questions put to torch, which says yes to all."""
    questions = []
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda x: questions.append(x) or True)
    monkeypatch.setattr(torch.version, "hip", None)
    with FakeTensorMode():
        yield questions


def test_torch_is_asked_about_causal_attention_with_grouped_heads(asked):
    assert has_varlen_attention(*heads(value_width=32), window=5)
    (question,) = asked
    shapes = [tensor.shape for tensor in (question.query, question.key, question.value)]
    assert shapes == [(1, 8, 10, 64), (1, 2, 10, 64), (1, 2, 10, 32)]
    assert question.is_causal and question.enable_gqa and question.attn_mask is None and question.dropout == 0


def test_what_torch_would_pad_cast_or_misread_is_refused(asked):
    query, key, value = heads()
    shifted, spaced = (
        heads(128)[1].as_strided(key.shape, *layout) for layout in (((256, 128, 1), 4), ((256, 128, 2), 0))
    )
    for tensors in (
        heads(device="cpu"),
        heads(dtype=torch.float32),
        heads(60, 60),
        (query, shifted, value),
        (query, spaced, value),
    ):
        assert not has_varlen_attention(*tensors, window=None)


def test_rocm_takes_no_window(asked, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert [has_varlen_attention(*heads(), window=window) for window in (None, 5)] == [True, False]


@pytest.mark.skipif(torch.backends.cuda.is_flash_attention_available(), reason="this torch has FlashAttention")
def test_a_torch_without_flash_attention_says_so():
    with FakeTensorMode():
        assert not has_varlen_attention(*heads(), window=None)
