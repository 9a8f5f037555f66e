"""The vocabulary's Triton kernels, compiled for GPUs ahead of time."""

import re

import pytest
import torch

import rlkernels as rk
from tests.support.aot import GPUS

STREAMING = ("_scan_kernel", "_gradient_kernel")


def _on_triton(function, *inputs, **options):
    result = function(*inputs, **options)
    if function is not rk.topk_divergence:
        sum(score.sum() for score in result if score is not None).backward()


def _floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def _ids(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


def every_kernel():
    ids, heavy = _ids(2, 7), {"entropy": True, "softcap": 30.0, "extra_ids": _ids(2, 7, 20)}
    _on_triton(rk.token_logprobs, _floats(2, 8, 151_936)[:, :-1], ids)
    _on_triton(rk.token_logprobs, _floats(2, 7, 151_936, dtype=torch.float16), ids, inplace_backward=True, **heavy)
    _on_triton(rk.token_logprobs, _floats(2, 7, 151_936, dtype=torch.float32), ids, **heavy)
    head = _floats(2, 7, 896), _floats(8192 + 4480, 896)
    _on_triton(rk.linear_logprobs, *head, ids, entropy=True, sync_free=True)
    for metric in ("tv", "kl"):
        _on_triton(rk.topk_divergence, _floats(9, 20), _floats(9, 20, dtype=torch.float32), metric=metric)


def odd_vocabulary():
    _on_triton(rk.token_logprobs, _floats(2, 7, 50_257), _ids(2, 7), entropy=True, softcap=30.0)


def over_a_support():
    """Two chunks of rows, so that the weight's gradient is added to."""
    head = _floats(2, 8, 896)[:, :-1], _floats(1000, 896, dtype=torch.float32), _ids(2, 7)
    options = {"logits_dtype": torch.float32, "scratch_bytes": 40_000}
    _on_triton(rk.linear_logprobs, *head, support_ids=_ids(2, 7, 20), **options)


def divergences():
    """The heaviest metric with both softcaps, and the usual one on half-precision logits."""
    heads = [_floats(n, 64) for n in (7, 8192, 7, 8192)]
    heavy = {"metric": "jsd", "softcap": 30.0, "other_softcap": 30.0}
    for options in (heavy, {"metric": "reverse_kl", "logits_dtype": torch.bfloat16}):
        rk.linear_divergence(*heads, reduction="token-mean", sync_free=True, **options)


def the_other_divergences():
    """On vocabularies that allow no wide loads, the second of which Triton makes a constant."""
    for metric, vocab_size in (("kl", 63), ("tv", 1)):
        heads = [_floats(n, 8) for n in (3, vocab_size, 3, vocab_size)]
        rk.linear_divergence(*heads, metric=metric, sync_free=True).sum().backward()


def lengths_and_temperatures():
    for batch, length, k, temperature in ((2, 7, 20, 0.7), (1, 1, 1, 1), (16, 4096, 15, 2.0)):
        logits, ids = _floats(batch, length + 1, 151_936)[:, :-1], _ids(batch, length)
        _on_triton(rk.token_logprobs, logits, ids, temperature=temperature, extra_ids=_ids(batch, length, k))


def numbers_of_rows_in_a_head():
    for n_rows in (2, 7, 1, 4099):
        _on_triton(rk.linear_logprobs, _floats(n_rows, 64), _floats(20_000, 64), _ids(n_rows), sync_free=True)


def sizes_that_triton_makes_constant():
    """A width or a stride of 1 arrives as a Python int, which has none of a tensor's methods."""
    _on_triton(rk.token_logprobs, _floats(1, 3, 1), _ids(1, 3), softcap=1)
    _on_triton(rk.token_logprobs, _floats(3, 1, 1, dtype=torch.float32), _ids(3, 1), extra_ids=_ids(3, 1, 1))
    _on_triton(rk.topk_divergence, _floats(1, 1), _floats(1, 1, dtype=torch.float16))


@pytest.fixture(scope="module", params=GPUS)
def compiled(request, compile_ahead):
    return request.param, compile_ahead(every_kernel, request.param)


def test_every_kernel_compiles_without_spills(compiled, compile_ahead):
    gpu, launches = compiled
    launches = launches + compile_ahead(odd_vocabulary, gpu)
    assert {launch.name for launch in launches} == {*STREAMING, "_merge_kernel", "_topk_kernel"}
    assert [(launch.name, launch.spilled) for launch in launches if launch.spilled] == []


def test_gathered_rows_move_in_wide_loads_without_spills_or_atomics(compiled, compile_ahead):
    gathering = [
        x for x in compile_ahead(over_a_support, compiled[0]) if x.name in ("_products_kernel", "_sums_kernel")
    ]
    assert len({launch.binary for launch in gathering}) == 3
    for launch in gathering:
        assert not launch.spilled and "atomic" not in launch.triton_ir
        assert re.search(r"load_dwordx4|ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32)", launch.assembly), launch.name


@pytest.mark.parametrize("gpu", GPUS)
def test_the_divergences_move_logits_in_wide_loads_without_spills(gpu, compile_ahead):
    launches = [launch for launch in compile_ahead(divergences, gpu) if "divergence" in launch.name]
    assert len({launch.binary for launch in launches}) == 4
    for launch in launches:
        assert not launch.spilled, launch.name
        assert re.search(r"load_dwordx4|ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32)", launch.assembly), launch.name


def test_the_other_divergences_compile(compile_ahead):
    launches = [launch for launch in compile_ahead(the_other_divergences, "sm_90") if "divergence" in launch.name]
    assert len({launch.binary for launch in launches}) == 4 and not any(launch.spilled for launch in launches)


def test_the_loops_over_an_odd_vocabulary_with_a_softcap_neither_divide_nor_exchange(compile_ahead):
    for launch in compile_ahead(odd_vocabulary, "sm_90"):
        if launch.name in STREAMING:
            blocks = re.findall(r"^(\$L__BB\w+):(.*?)(?=^\$L__BB|\Z)", launch.assembly, re.DOTALL | re.MULTILINE)
            (loop,) = (body for label, body in blocks if f"{label};" in body and body.count("ex2.approx") >= 32)
            assert not re.search(r"\b(div|shfl|bar)\.", loop), launch.name


def test_logits_move_in_128_bit_loads_and_stores(compiled):
    gpu, launches = compiled
    load, store = (
        (rf"(?:global|buffer)_{access}_dwordx4" for access in ("load", "store"))
        if gpu == "gfx942"
        else (rf"{access}\.global\S*\.(?:v4\.b32|v2\.b64|v8\.b32)" for access in ("ld", "st"))
    )
    for launch in launches:
        if launch.name in STREAMING:
            assert len(re.findall(load, launch.assembly)) >= 1, launch.name
        if launch.name == "_gradient_kernel":
            assert len(re.findall(store, launch.assembly)) >= 2


def test_rows_are_found_with_64_bit_offsets(compiled):
    for launch in compiled[1]:
        if launch.name in STREAMING:
            assert set(re.findall(r"tt\.addptr %logits_ptr,[^\n]*, (i\d+)", launch.triton_ir)) == {"i64"}


def test_a_new_length_temperature_or_k_compiles_nothing(compile_ahead):
    launches = compile_ahead(lengths_and_temperatures, "sm_90")
    assert [launch.name for launch in launches[:3]] == ["_scan_kernel", "_merge_kernel", "_gradient_kernel"]
    assert [launch.binary for launch in launches] == [launch.binary for launch in launches[:3]] * 3


def test_a_new_number_of_rows_compiles_nothing_in_a_head_of_several_tiles(compile_ahead):
    launches = compile_ahead(numbers_of_rows_in_a_head, "sm_90")
    assert len({launch.binary for launch in launches}) == len({launch.name for launch in launches}) == 3


def test_sizes_of_one_compile(compile_ahead):
    assert len({launch.binary for launch in compile_ahead(sizes_that_triton_makes_constant, "sm_90")}) == 7
