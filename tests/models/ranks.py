"""What each of two ranks runs for test_distributed.py. The oracle is each sequence alone, in one process."""

import contextlib
import functools
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard

import rlkernels as rk
from rlkernels.integrations.transformers import (
    model_divergence,
    model_hidden_states,
    model_logprobs,
    model_policy_backward,
    model_policy_loss,
)
from rlkernels.models import dispatch
from rlkernels.models.api import Pool, backward_of_batch
from rlkernels.models.distributed import pool
from tests.models import vision
from tests.models.support import (
    DELTA_RULE,
    EXPERTS,
    MAMBA_2,
    ROLLOUTS,
    VOCAB,
    Batch,
    assert_near,
    embedded,
    gradient,
    own_divergence,
    own_log_softmax,
    own_logprobs,
    own_states,
    padded,
    tiny_hybrid,
    tiny_model,
)
from tests.models.wrapped import collected_gradient, ddp, deepspeed_engine, fsdp1, fsdp2

PROMPT, OTHER_PROMPT, TURN = list(range(2, 14)), list(range(14, 24)), [30, 31, 32, 33, 34, 35]
GROUP = [(PROMPT, [20 + n] * 5) for n in range(4)]
TURNS = [(PROMPT, [*TURN, *[20 + n] * 2]) for n in range(3)]
OTHER_GROUP = [(OTHER_PROMPT, [5 + n] * 6) for n in range(4)]
MAX_TOKENS = 20
# For each rank, its rollouts and their advantages.
SCATTERED = [(GROUP[:2] + OTHER_GROUP[:2], [1.0, -1.0, 2.0, 1.0]), (OTHER_GROUP[2:] + GROUP[2:], [-1.0, 3.0, 2.0, 1.0])]
DEEP_AND_FLAT = [(GROUP + TURNS, [1.0, 0.0, -1.0, 2.0, 1.0, -2.0, 1.0]), (ROLLOUTS[:3], [1.0, 0.0, -1.0])]
ONE_WITHOUT_GRADIENT = [(ROLLOUTS[:4], [1.0, 0.0, -1.0, 2.0]), (OTHER_GROUP, [0.0] * 4)]
ONE_EMPTY = [([], []), (GROUP, [1.0, -1.0, 2.0, 1.0])]
# Under sharding, the one call of rank 1 is cut to keep up with the trunk and the branches of rank 0.
HELD_AND_WHOLE = [(GROUP, [1.0, -1.0, 2.0, 1.0]), (OTHER_GROUP[:2], [1.0, -2.0])]
# Each with whether it is pooled.
STEPS = [
    (DEEP_AND_FLAT, False),
    (SCATTERED, True),
    (HELD_AND_WHOLE, False),
    (ONE_WITHOUT_GRADIENT, False),
    (ONE_EMPTY, False),
]
# Of SCATTERED: each group is on one rank, in a trunk and two calls of branches. No rollout's last token need run.
SHARED_WORK = (4 * 17 + 4 * 16, *[12 + 4 * 4 + 10 + 4 * 5] * 2, 6)
CASES, SLOW_CASES, DEEPSPEED_CASES = {}, {}, {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def batch_of(rollouts):
    return padded(rollouts) if rollouts else Batch(*torch.zeros((3, 0, 0), dtype=torch.long))


def own_share(shares):
    rollouts, advantages = shares[dist.get_rank()]
    return batch_of(rollouts), torch.tensor(advantages)


def step(model, shares, pooled=False, **options):
    """Its gradient is that of the sum over all ranks."""
    batch, advantages = own_share(shares)
    options = {"objective": rk.Reinforce(), "reduction": "token-sum", "max_tokens": MAX_TOKENS} | options
    options |= {"group": dist.group.WORLD} if pooled else {"normalizer": 1 / len(shares)}
    return model_policy_backward(model, *batch[:2], None, advantages, batch.mask, **options)


def expected_gradient(plain, shares):
    parts = [own_logprobs(plain, padded(rollouts)).T @ torch.tensor(signs) for rollouts, signs in shares if rollouts]
    return gradient(plain, -torch.cat(parts).sum())


def assert_own_scores(logprobs, plain, shares, tolerance=2e-5):
    batch, _ = own_share(shares)
    assert logprobs.shape == batch.mask.shape
    if len(logprobs):
        assert_near(logprobs, own_logprobs(plain, batch), tolerance)


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def halved(model):
    model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight) / 2
    return model


def hooked(model):
    """The hook sees a whole row, so the model runs one sequence at a time."""
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * 1.5)
    return model


def with_frozen_layer(model):
    model.model.layers[1].requires_grad_(False)
    return model


def trains(build, wrap, shares_prefixes=True, tolerance=2e-5):
    plain, model = build(), wrap(build())
    for shares, pooled in STEPS:
        expected, result = expected_gradient(plain, shares), step(model, shares, pooled)
        assert_own_scores(result.scores.logprobs, plain, shares, tolerance)
        assert_near(collected_gradient(model, plain), expected, tolerance)
        assert not pooled or (result.work == SHARED_WORK) == shares_prefixes

    shares = ONE_WITHOUT_GRADIENT
    (batch, advantages), expected = own_share(shares), expected_gradient(plain, shares)
    with torch.no_grad():
        old = model_logprobs(model, *batch, max_tokens=MAX_TOKENS, group=dist.group.WORLD).logprobs
    assert_own_scores(old, plain, shares, tolerance)
    options = {"objective": rk.Reinforce(), "reduction": "token-sum", "normalizer": 0.5}
    loss = model_policy_loss(model, *batch[:2], old, advantages, batch.mask, **options).loss
    getattr(model, "backward", torch.Tensor.backward)(loss)
    assert_near(collected_gradient(model, plain), expected, tolerance)


def shallow_model():
    return tiny_model(initializer_range=0.1)


HALF = torch.bfloat16
FSDP1_HALF = {"mixed_precision": MixedPrecision(HALF, torch.float32)}
FSDP2_HALF = {"mp_policy": MixedPrecisionPolicy(HALF, torch.float32, output_dtype=HALF)}
UNSHARED = {"shares_prefixes": False}
# How to build the model, how to wrap it, and the options of `trains`.
TRAINED = {
    "ddp": (tiny_model, ddp, {}),
    "ddp finding unused parameters": (tiny_model, lambda m: ddp(m, find_unused_parameters=True), {}),
    "ddp with checkpointing": (tiny_model, lambda m: ddp(checkpointed(m, False), gradient_as_bucket_view=True), {}),
    "ddp with reentrant checkpointing": (tiny_model, lambda m: ddp(checkpointed(m, True)), {}),
    "ddp one sequence at a time": (lambda: hooked(tiny_model()), ddp, UNSHARED),
    "fsdp2 with a tied head": (lambda: tiny_model(tie_word_embeddings=True), fsdp2, {}),
    "fsdp2 with checkpointing": (tiny_model, lambda m: fsdp2(checkpointed(m, False), head_apart=True), {}),
    "fsdp2 with reentrant checkpointing": (tiny_model, lambda m: fsdp2(checkpointed(m, True)), {}),
    "fsdp2 in bfloat16": (shallow_model, lambda m: fsdp2(m, **FSDP2_HALF), {"tolerance": 0.03}),
    "fsdp2 from own logits": (lambda: halved(tiny_model()), lambda m: fsdp2(m, head_apart=True), {}),
    "fsdp2 padded after a trial that raised in a layer": (lambda: tiny_model("bloom"), fsdp2, UNSHARED),
    "fsdp2 one sequence at a time": (lambda: hooked(tiny_model()), fsdp2, UNSHARED),
    "ddp with a delta rule": (lambda: tiny_hybrid(**DELTA_RULE), lambda m: ddp(checkpointed(m, True)), {}),
    "fsdp2 with Mamba2": (lambda: tiny_hybrid(**MAMBA_2), lambda m: fsdp2(checkpointed(m, False)), {}),
    "fsdp1 with a delta rule": (lambda: tiny_hybrid(**DELTA_RULE), fsdp1, {}),
    "fsdp1 with flat parameters": (tiny_model, lambda m: fsdp1(m, use_orig_params=False), {}),
    "fsdp1 with checkpointing": (lambda: with_frozen_layer(tiny_model()), lambda m: fsdp1(checkpointed(m, False)), {}),
    "fsdp1 in bfloat16 with reentrant checkpointing": (
        shallow_model,
        lambda m: fsdp1(checkpointed(m, True), **FSDP1_HALF),
        {"tolerance": 0.03},
    ),
    "fsdp1 padded after a trial that raised in a layer": (lambda: tiny_model("bloom"), fsdp1, UNSHARED),
}
TRAINED_BY_DEEPSPEED = {
    "zero 3": (tiny_model, deepspeed_engine, {}),
    "zero 3 with Mamba2": (lambda: tiny_hybrid(**MAMBA_2), deepspeed_engine, {}),
    "zero 3 with checkpointing": (tiny_model, lambda m: deepspeed_engine(checkpointed(m, False)), {}),
    "zero 3 with reentrant checkpointing": (tiny_model, lambda m: deepspeed_engine(checkpointed(m, True)), {}),
    "zero 3 padded after a trial that raised in a layer": (lambda: tiny_model("bloom"), deepspeed_engine, UNSHARED),
    "zero 3 one sequence at a time": (lambda: hooked(tiny_model()), deepspeed_engine, UNSHARED),
    **{f"zero {n}": (tiny_model, functools.partial(deepspeed_engine, stage=n), {}) for n in range(3)},
}
for cases, trained in ((CASES, TRAINED), (DEEPSPEED_CASES, TRAINED_BY_DEEPSPEED)):
    cases |= {name: functools.partial(trains, build, wrap, **more) for name, (build, wrap, more) in trained.items()}


@case
def ddp_synchronises_once_and_makes_no_idle_call():
    plain, model, reductions = tiny_model(), ddp(tiny_model()), []
    model.register_comm_hook(None, lambda _, bucket: reductions.append(bucket.index()) or allreduce_hook(None, bucket))
    with model.no_sync():
        step(model, DEEP_AND_FLAT)
    assert not reductions
    with embedded(model.module) as calls:
        step(model, SCATTERED, pooled=True)
    assert reductions == [0] and sum(with_graph for *_, with_graph in calls) == 3
    expected = expected_gradient(plain, DEEP_AND_FLAT) + expected_gradient(plain, SCATTERED)
    assert_near(collected_gradient(model, plain), expected)


def runs_compiled_around_ddp():
    plain, inner, is_compiled = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1), []

    def backend(graph, _inputs):
        return lambda *inputs: is_compiled.append(True) or graph(*inputs)

    def backward(loss):
        calls_compiled.append(len(is_compiled))
        loss.backward()

    model, calls_compiled = torch.compile(ddp(inner), backend=backend, dynamic=True), [0]
    step(model, SCATTERED, pooled=True, backward=backward)
    assert calls_compiled[0] < calls_compiled[1] < calls_compiled[2]
    assert_near(collected_gradient(model, plain), expected_gradient(plain, SCATTERED))


SLOW_CASES["ddp inside compile"] = runs_compiled_around_ddp


@case
def sharded_ranks_skip_a_backward_only_where_that_is_faster():
    model = fsdp2(tiny_model())
    both_mixed = [(GROUP + OTHER_GROUP, [1.0] * 4 + [0.0] * 4)] * 2
    one_of_each = [(GROUP, [1.0] * 4), (OTHER_GROUP, [0.0] * 4)]
    for shares, expected in ((SCATTERED, [True]), (one_of_each, [True]), (both_mixed, [False, True])):
        step(model, shares, max_tokens=100)
        with embedded(model) as calls:
            step(model, shares, max_tokens=100)
        assert [with_graph for *_, with_graph in calls] == expected


@contextlib.contextmanager
def raising(module, in_call, error):
    """On rank 1. It goes into the class, since the checks of a model would notice a hook."""
    forward, calls = type(module).forward, []

    def fail(self, *arguments, **keywords):
        calls.extend([None] * (self is module))
        if self is module and len(calls) == in_call and dist.get_rank() == 1:
            raise error
        return forward(self, *arguments, **keywords)

    with mock.patch.object(type(module), "forward", functools.wraps(forward)(fail)):
        yield
    assert len(calls) >= in_call


def survives_errors(wrap, failing_trial_calls=(1, 3), tolerance=2e-5):
    plain, inner = shallow_model(), shallow_model()
    attention, model = inner.model.layers[0].self_attn, wrap(inner)

    def right_step():
        expected, result = expected_gradient(plain, SCATTERED), step(model, SCATTERED, pooled=True)
        assert_near(collected_gradient(model, plain), expected, tolerance)
        return result.work

    for in_call in failing_trial_calls:
        with raising(attention, in_call, RuntimeError("can't allocate memory")), torch.no_grad():
            scores = model_logprobs(model, *own_share(DEEP_AND_FLAT)[0], max_tokens=MAX_TOKENS)
        assert_own_scores(scores.logprobs, plain, DEEP_AND_FLAT, tolerance)
    assert right_step() == SHARED_WORK  # the failure has not become a verdict

    for in_call, is_partial in ((2, False), (3, True)):  # the trunk is held, and then one branch has had its backward
        with raising(attention, in_call, torch.OutOfMemoryError("full")), pytest.raises(torch.OutOfMemoryError) as seen:
            step(model, SCATTERED, pooled=True)
        assert hasattr(seen.value, "__notes__") == is_partial
        if is_partial:
            collected_gradient(model, plain)
        right_step()


def survives_a_broken_backward(wrap):
    plain, inner = tiny_model(), tiny_model()
    model = wrap(inner)
    step(model, SCATTERED, pooled=True)
    with (
        mock.patch("rlkernels.models.layers.held._Join.backward", side_effect=torch.OutOfMemoryError("full")),
        pytest.raises(torch.OutOfMemoryError),
    ):
        step(model, SCATTERED, pooled=True)
    model.zero_grad()
    step(model, SCATTERED, pooled=True)
    assert_near(collected_gradient(model, plain), expected_gradient(plain, SCATTERED))


CASES |= {
    "fsdp2 after errors on one rank": lambda: survives_errors(functools.partial(fsdp2, head_apart=True)),
    "fsdp1 after errors on one rank": lambda: survives_errors(functools.partial(fsdp1, **FSDP1_HALF), tolerance=0.03),
    "fsdp2 after an error in the backward": lambda: survives_a_broken_backward(fsdp2),
    "fsdp1 after an error in the backward": lambda: survives_a_broken_backward(fsdp1),
}


def releases_weights_in_a_trunks_backward():
    model, gathered = deepspeed_engine(tiny_model()), []

    def note(_gradient):
        gathered.append(sum(weight.ds_status.name == "AVAILABLE" for weight in model.parameters()))

    step(model, SCATTERED, pooled=True)
    model.module.get_input_embeddings().weight.register_hook(note)  # the last of each backward
    step(model, SCATTERED, pooled=True)
    assert gathered[-1] <= max(gathered[:-1]) < len(list(model.parameters())) / 2


def refuses_an_old_zero_2():
    model = deepspeed_engine(tiny_model(), stage=2)
    old = mock.patch("importlib.metadata.version", return_value="0.18.7")
    step(model, SCATTERED)
    with old, pytest.raises(RuntimeError, match="need DeepSpeed"):
        step(model, SCATTERED)


DEEPSPEED_CASES["zero 2 on an old version"] = refuses_an_old_zero_2
DEEPSPEED_CASES["zero 3 releases weights in a trunk's backward"] = releases_weights_in_a_trunks_backward
DEEPSPEED_CASES["zero 3 after errors on one rank"] = lambda: survives_errors(deepspeed_engine, (2, 3), 1e-4)


def options_of(plain, batch, seed, n_candidates):
    """Tensors of every form, as a function of the batch alone."""
    generator, count = torch.Generator().manual_seed(seed), len(batch.mask)
    with torch.no_grad():
        noise = 0.3 * torch.randn(*batch.mask.shape, VOCAB, generator=generator)
        sampler = (own_log_softmax(plain, batch) + noise).log_softmax(-1)
    top_logprobs, top_ids = sampler.topk(n_candidates)
    old = sampler.gather(2, batch.input_ids[..., None])[..., 0]
    return {
        "old_logprobs": old,
        "advantages": torch.randn(count, generator=generator) * (torch.arange(count) != 1),
        "weights": torch.rand(count, 1, generator=generator),
        "temperature": 0.8 + 0.4 * torch.rand(old.shape, generator=generator),
        "ref_logprobs": old - 0.1,
        "top_ids": top_ids,
        "top_logprobs": top_logprobs,
    }


def stacked(parts, fill=0):
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)][1:]
    rows = [part.new_full((len(part), *shape), fill) for part in parts]
    for padded_part, part in zip(rows, parts, strict=True):
        padded_part[tuple(map(slice, part.shape))] = part
    return torch.cat(rows)


@case
def a_group_gives_what_one_process_gives_for_all_rollouts():
    build, rank = functools.partial(tiny_model, "qwen3_moe", **EXPERTS), dist.get_rank()
    plain, model = build(), ddp(build())
    batches = [padded(GROUP[:3] + ROLLOUTS[:2]), padded(GROUP[3:] + ROLLOUTS[2:4])]
    tensors = [batch._asdict() | options_of(plain, batch, seed, 3 + seed) for seed, batch in enumerate(batches)]
    whole = {name: stacked([each[name] for each in tensors], -100 * (name == "top_ids")) for name in tensors[0]}
    rows = (slice(0, 5), slice(5, None))[rank]
    always = (*Batch._fields, "old_logprobs", "advantages")
    for names, options in (
        (("top_ids", "top_logprobs"), {"objective": rk.DPPO(), "entropy_coef": 0.1}),
        (("weights",), {"objective": rk.GSPO(), "reduction": "seq-mean-token-mean", "score_all": False}),
        (("temperature", "ref_logprobs"), {"objective": rk.PPO(), "kl_penalty": rk.KLPenalty(0.1), "normalizer": 7.0}),
        ((), {"objective": rk.PPO(), "reduction": "token-sum", "router_loss_coef": 0.5}),
        ((), {"objective": rk.CISPO(), "reduction": "none"}),
    ):
        options["max_tokens"] = MAX_TOKENS
        alone = options | ({"normalizer": 14.0} if "normalizer" in options else {})
        expected = model_policy_backward(plain, **{name: whole[name] for name in (*always, *names)}, **alone)
        own = {name: tensors[rank][name] for name in (*always, *names)}
        actual = model_policy_backward(model, **own, **options, group=dist.group.WORLD)

        assert_near(collected_gradient(model, plain), collected_gradient(plain, plain))
        assert actual.stats.to_dict() == pytest.approx(expected.stats.to_dict(), rel=1e-4, abs=1e-6)
        assert actual.work.tokens_given == expected.work.tokens_given
        for got, wanted in zip((actual.loss, *actual.scores), (expected.loss, *expected.scores), strict=True):
            if wanted is not None and wanted.dim():
                assert got.shape[:2] == batches[rank].mask.shape
                wanted = wanted[rows][tuple(map(slice, got.shape))]
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@case
def further_inputs_keep_the_rollouts_with_their_owners():
    plain, model = tiny_model(), fsdp2(tiny_model())
    batch, _ = own_share(SCATTERED)
    inputs = {"position_ids": batch.attention_mask.cumsum(1) - 1} if dist.get_rank() else {}
    assert_own_scores(step(model, SCATTERED, pooled=True, **inputs).scores.logprobs, plain, SCATTERED)
    assert_near(collected_gradient(model, plain), expected_gradient(plain, SCATTERED))


def with_images(wrap, family, second_rank):
    """The ranks have images in different calls."""
    plain, model = vision.MODELS[family](), wrap(vision.MODELS[family]())
    by_rank = [vision.Pictures(family, rollouts) for rollouts in (vision.ROLLOUTS[:3], second_rank)]
    total = sum(own_logprobs(plain, each.batch, inputs_of=each.of_row).sum() for each in by_rank)
    expected, own = gradient(plain, -total / 2), by_rank[dist.get_rank()]
    arguments = *own.batch[:2], None, torch.ones(len(own.batch.mask)), own.batch.mask
    model_policy_backward(
        model, *arguments, objective=rk.Reinforce(), reduction="token-sum", max_tokens=1, **own.inputs
    )
    assert_near(collected_gradient(model, plain), expected, 1e-4)


def with_sharded_tower(model):
    for block in (*model.model.visual.blocks, *model.model.language_model.layers, model):
        fully_shard(block, mesh=init_device_mesh("cpu", (2,)))
    return model


@case
def fsdp1_reduces_a_vision_tower_when_the_last_backward_has_no_image():
    """The last backward is that of the trunk, which is text."""
    plain, model = vision.MODELS["qwen3_vl"](), vision.MODELS["qwen3_vl"]()
    units = {type(model.model.visual.blocks[0]), type(model.model.language_model.layers[0])}
    model = fsdp1(model, units)
    own = vision.Pictures("qwen3_vl", [([*PROMPT, *OTHER_PROMPT, 6, image], [8, 9]) for image in "ab"])
    expected = gradient(plain, -own_logprobs(plain, own.batch, inputs_of=own.of_row).sum())

    def accumulate(loss):
        with model.no_sync():
            loss.backward()

    how = {"max_tokens": 1, "backward": accumulate, "last_backward": torch.Tensor.backward}
    _, work = backward_of_batch(model, *own.batch, own.inputs, lambda _, scores, __: -scores.logprobs.sum(), **how)
    assert work.calls == 3
    assert_near(collected_gradient(model, plain), expected, 1e-4)


CASES |= {
    "ddp with images": lambda: with_images(ddp, "qwen3_vl", vision.ROLLOUTS[3:]),
    "fsdp2 with images": lambda: with_images(with_sharded_tower, "qwen3_vl", vision.ROLLOUTS[3:]),
    "fsdp2 with images on one rank": lambda: with_images(with_sharded_tower, "qwen2_5_vl", ROLLOUTS),
}


@case
def ranks_without_any_rollout_get_a_gradient_of_zero():
    plain, model = tiny_model(), fsdp2(tiny_model())
    for shares in (ONE_EMPTY, [([], [])] * 2):
        result = step(model, shares, pooled=True, reduction="token-mean")
        assert result.scores.logprobs.shape == own_share(shares)[0].mask.shape
        found = collected_gradient(model, plain)
    assert result.loss == 0 and not found.any()


@case
def a_fault_of_one_rank_raises_on_all():
    model, rank = fsdp2(tiny_model()), dist.get_rank()
    batch, _ = own_share(SCATTERED)
    for options, message in (
        ({"max_tokens": 20 + rank}, "max_tokens must be the same on every rank"),
        ({"max_tokens": 20 * rank}, "max_tokens must be"),
        ({"reduction": ("token-sum", "token-mean")[rank]}, "reduction must be the same"),
        ({"normalizer": torch.tensor(3.0 + rank)}, "normalizer must be the same"),
        ({"entropy_coef": 0.1 * rank}, "entropy_coef must be the same"),
        ({"weights": torch.ones(4) if rank else None}, "weights must be the same"),
        ({"weights": torch.ones(4 + rank)}, "weights must have the shape"),
        ({"weights": torch.ones(batch.mask.shape[: 1 + rank])}, "the form of weights must be the same"),
    ):
        with pytest.raises(ValueError, match=message):
            step(model, SCATTERED, pooled=True, **options)
    with pytest.raises(ValueError, match="objective must be the same"):
        old, objective = torch.zeros(batch.mask.shape), rk.PPO(0.2 + 0.1 * rank)
        model_policy_backward(
            model, *batch[:2], old, old, batch.mask, objective=objective, max_tokens=20, group=dist.group.WORLD
        )
    with pytest.raises(ValueError, match="group cannot pool scores that await your backward"):
        model_logprobs(model, *batch, group=dist.group.WORLD)


@case
def a_pool_moves_any_value_there_and_back():
    model, (batch, _) = tiny_model(), own_share(SCATTERED)
    ids, is_real = batch.input_ids, batch.attention_mask.bool()
    for digest_size in (pool._DIGEST_SIZE, 40):
        with mock.patch.object(pool, "_DIGEST_SIZE", digest_size):
            pooled = Pool(model, *batch, group=dist.group.WORLD)
        pairs = zip(pooled.input_ids, pooled.attention_mask, pooled.mask, strict=True)
        dealt = sorted((row[real & ~scored].tolist(), row[scored].tolist()) for row, real, scored in pairs)
        assert dealt in (GROUP, OTHER_GROUP)

    def values_of(ids, is_real):
        ids = ids * is_real
        per_token = {"flags": ids % 2 == 1, "halves": (ids / 7).bfloat16(), "pairs": torch.stack([ids, -ids], 2)}
        return per_token | {"sums": ids.sum(1).double(), "column": ids.amax(1, keepdim=True).short(), "absent": None}

    taken = pooled.take(values_of(ids, is_real))
    torch.testing.assert_close(taken, values_of(pooled.input_ids, pooled.attention_mask), rtol=0, atol=0)
    torch.testing.assert_close(pooled.give_back(taken), values_of(ids, is_real), rtol=0, atol=0)
    widths = pooled.take(torch.full((len(ids),), 1 + dist.get_rank()))
    ragged = pooled.take(ids[..., None].expand(-1, -1, 1 + dist.get_rank()), fill=-100)
    is_given = pooled.attention_mask[..., None] & (torch.arange(2) < widths[:, None, None])
    assert torch.equal(ragged, pooled.input_ids[..., None].where(is_given, -100))


def distils(wrap, wrap_other, build=tiny_model):
    """Without `wrap_other`, the other is the model without its adapter."""
    plain, model = build(), wrap(build())
    plain_other = tiny_model(hidden_size=24) if wrap_other else tiny_model()
    other = wrap_other and wrap_other(tiny_model(hidden_size=24))
    options = {"metric": "reverse_kl", "reduction": "token-sum", "normalizer": 0.5}
    for shares, how in (
        (DEEP_AND_FLAT, {"max_tokens": MAX_TOKENS, "backward": True}),
        (ONE_EMPTY, {"max_tokens": MAX_TOKENS, "backward": True}),
        (SCATTERED, {}),
    ):
        parts = [own_divergence(plain, plain_other, padded(each), "reverse_kl").sum() for each, _ in shares if each]
        expected = gradient(plain, sum(parts))
        loss = model_divergence(model, other, *own_share(shares)[0], **options, **how)
        if not how:
            getattr(model, "backward", torch.Tensor.backward)(loss)
        assert_near(collected_gradient(model, plain), expected)


def with_adapter():
    import peft

    return peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"]))


def fsdp2_with_adapter(model):
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def gives_states(wrap):
    plain, model = tiny_model(), wrap(tiny_model())
    for shares in (SCATTERED, ONE_EMPTY):
        expected = gradient(plain, sum(own_states(plain, padded(each)).sin().sum() for each, _ in shares if each))
        (2 * model_hidden_states(model, *own_share(shares)[0][:2]).sin().sum()).backward()
        assert_near(collected_gradient(model, plain), expected)


HEAD_APART = functools.partial(fsdp2, head_apart=True)
CASES |= {
    "divergence of fsdp2 from fsdp2": lambda: distils(HEAD_APART, HEAD_APART),
    "divergence of fsdp1 from fsdp1": lambda: distils(fsdp1, fsdp1),
    "divergence of ddp from fsdp2": lambda: distils(ddp, HEAD_APART),
    "divergence of ddp from a whole model": lambda: distils(ddp, lambda other: other),
    "divergence of fsdp2 from itself without its adapter": lambda: distils(fsdp2_with_adapter, None, with_adapter),
    "hidden states under ddp": lambda: gives_states(ddp),
    "hidden states under fsdp1": lambda: gives_states(fsdp1),
    "hidden states under fsdp2": lambda: gives_states(fsdp2),
}
DEEPSPEED_CASES["divergence of zero 3 from zero 3"] = lambda: distils(deepspeed_engine, deepspeed_engine)


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    dispatch._CPU_CALL_COST = 1  # at these sizes no call would be worth its cost
    report = {}
    for name in names:
        try:
            (CASES | SLOW_CASES | DEEPSPEED_CASES)[name]()
            report[name] = None
        except BaseException:
            report[name] = traceback.format_exc()
            break  # the ranks are out of step
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
