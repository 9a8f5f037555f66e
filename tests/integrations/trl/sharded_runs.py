"""Whole runs on each of two ranks, sharded by Accelerate itself. The results are saved in the folder given."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from tests.integrations.trl.support import HOSTS, make_trainer, reward, saved_model
from tests.integrations.trl.two_ranks import ONE_RANK_IDLE, SPREAD

RUNS = {
    "tied": (True, {"num_iterations": 2, "steps_per_generation": 4}),
    "held prompts": (False, SPREAD | {"activation_checkpointing": True, "reward_funcs": reward}),
    "generated": (False, {"rollout_func": None, "max_steps": 2}),
    "one by one": (False, {"top_entropy_quantile": 0.7}),
    "reference": (False, {"beta": 0.1, "eval_strategy": "steps", "eval_steps": 2}),
}
ZERO_3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    # By default weights as small as these would stay whole on every rank.
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
}


def under_zero_3(host, model, config):
    import deepspeed

    # Gloo does the same work as this op, which would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    trainer = make_trainer(host, model, deepspeed=ZERO_3, **config)
    trainer.train()
    head = trainer.model.lm_head.weight
    assert 2 * head.ds_tensor.numel() == head.ds_numel and not head.ds_persist
    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
        return trainer, {name: value.clone() for name, value in trainer.model.named_parameters()}


def under_fsdp2(host, model, config):
    trainer = make_trainer(host, model, fsdp=True, fsdp_config={"version": 2}, **config)
    trainer.train()
    return trainer, {name: value.full_tensor() for name, value in trainer.model.state_dict().items()}


def trained(train, host, tied, config):
    trainer, weights = train(host, saved_model(tie_word_embeddings=tied), ONE_RANK_IDLE | config | {"use_cpu": False})
    return {"weights": weights, "history": trainer.state.log_history}


if __name__ == "__main__":
    folder, sharding = sys.argv[1:]
    # Accelerate shards only what it takes for GPUs. Told to use the CPU, it would replicate the model.
    os.environ |= {"ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    for tied in (False, True):
        saved_model(tie_word_embeddings=tied)
    train = {"zero 3": under_zero_3, "fsdp2": under_fsdp2}[sharding]
    results = {name: [trained(train, host, *run) for host in HOSTS] for name, run in RUNS.items()}
    torch.save(results, Path(folder) / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
