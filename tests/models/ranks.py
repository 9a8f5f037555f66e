"""What each of two ranks runs for test_distributed.py. The ranks have different trees, and one has no gradient."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import rlkernels as rk
from rlkernels.integrations.transformers import model_logprobs, model_policy_loss
from rlkernels.models.probe import Probe
from tests.models.support import (
    CONVOLUTIONAL,
    ROLLOUTS,
    assert_near,
    embedded,
    gradient,
    own_logprobs,
    padded,
    tiny_model,
)

# For each step and rank: its rollouts and their advantages.
STEPS = [
    [(ROLLOUTS[:4], [1.0, 0.0, -1.0, 2.0]), (ROLLOUTS[4:], [0.0, 0.0, 0.0])],
    [(ROLLOUTS[:1], [1.0]), (ROLLOUTS[2:], [1.0, -1.0, 0.0, 2.0, 0.0])],
]


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model, head_apart=False, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    for module in (*layers, *[model.lm_head] * head_apart, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def halved(model):
    model.lm_head.forward = lambda hidden: torch.nn.functional.linear(hidden, model.lm_head.weight) / 2
    return model


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
# How to build the model, how to wrap it, and whether it gets the tree and the fused head.
CASES = {
    "ddp": (tiny_model, ddp, True, True),
    "ddp finding unused parameters": (tiny_model, lambda model: ddp(model, find_unused_parameters=True), True, True),
    "ddp with checkpointing": (tiny_model, lambda model: ddp(checkpointed(model)), True, True),
    "fsdp": (lambda: tiny_model(tie_word_embeddings=True), fsdp, True, True),
    "fsdp with the head apart": (tiny_model, lambda model: fsdp(checkpointed(model), head_apart=True), True, True),
    "fsdp in bfloat16": (lambda: tiny_model(initializer_range=0.1), lambda m: fsdp(m, mp_policy=BFLOAT16), True, True),
    "fsdp from own logits": (lambda: halved(tiny_model()), lambda model: fsdp(model, head_apart=True), True, False),
    "fsdp padded": (lambda: tiny_model(**CONVOLUTIONAL), fsdp, False, True),
    "fsdp after a check that raised in a layer": (lambda: tiny_model("bloom"), fsdp, False, True),
}


def check(name):
    build, wrap, is_tree, is_fused = CASES[name]
    plain, inner = build(), build()
    model, tolerance = wrap(inner), 0.03 if "bfloat16" in name else 2e-5
    weights = list(model.parameters())  # the shards, as an optimiser holds them
    for step in STEPS:
        shares = [(padded(rollouts), torch.tensor(advantages)) for rollouts, advantages in step]
        total = sum(-(own_logprobs(plain, batch) * advantages[:, None]).sum() for batch, advantages in shares)
        expected = gradient(plain, total / len(shares))

        batch, advantages = shares[dist.get_rank()]
        with torch.no_grad():
            old = model_logprobs(model, *batch).logprobs
        assert_near(old, own_logprobs(plain, batch), tolerance)
        for weight in weights:
            weight.grad = None
        with embedded(inner) as calls:
            arguments = batch.input_ids, batch.attention_mask, old, advantages, batch.mask
            model_policy_loss(model, *arguments, objective=rk.Reinforce(), reduction="token-sum").loss.backward()
        gradients = [weight.grad for weight in weights]
        whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in gradients]
        assert_near(torch.cat([x.flatten().double() for x in whole]), expected, tolerance)
        if len(advantages) > 3:
            assert (calls[-1][0] == 1) == is_tree
            assert not calls[-2][2]
    assert any("own logits" in message for message in Probe.of(model)._logged) != is_fused


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    report = {}
    for name in CASES:
        try:
            check(name)
            report[name] = None
        except Exception:
            report[name] = traceback.format_exc()
            break  # the ranks are out of step
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
