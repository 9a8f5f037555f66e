"""Each way to spread a model over two ranks on the CPU, and its whole gradient."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

RATE = 0.01


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def layers_of(model):
    return model.transformer.h if hasattr(model, "transformer") else model.model.layers


def fsdp2(model, head_apart=False, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*layers_of(model), *[model.lm_head] * head_apart, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp1(model, units=None, **options):
    policy = ModuleWrapPolicy(units or {type(layers_of(model)[0])})
    options = {"use_orig_params": True, "device_id": torch.device("cpu")} | options
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)


def deepspeed_engine(model, stage=3):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take a minute to compile
    # By default weights as small as these would stay whole on every rank.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero["stage3_prefetch_bucket_size"] = 0
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    config["gradient_clipping"] = 0.0
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), RATE), config=config)[0]


def collected_gradient(model, plain):
    """Of the whole model, as one vector. It is zeroed for the next step."""
    if hasattr(model, "zero_optimization_stage"):
        return undone_update(model, plain)
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    if is_fsdp1 and not model._use_orig_params:
        return undone_update(model, plain)
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True) if is_fsdp1 else contextlib.nullcontext():
        parts = [weight.grad for weight in model.parameters() if weight.requires_grad]
        whole = torch.cat([(x.full_tensor() if hasattr(x, "full_tensor") else x).flatten().double() for x in parts])
    model.zero_grad()
    return whole


def undone_update(model, plain):
    """For wrappers that hide their gradients: a step of SGD, which `plain` takes too."""
    if isinstance(model, FullyShardedDataParallel):
        torch.optim.SGD(model.parameters(), RATE).step()
        model.zero_grad()
        gathered = FullyShardedDataParallel.summon_full_params(model)
    else:
        model.step()
        gathered = sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters()))
    with gathered, torch.no_grad():
        before, after = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (plain, model))
    torch.nn.utils.vector_to_parameters(after, plain.parameters())
    return (before - after).double() / RATE
