"""What each of two ranks does under torchrun. It saves its results in the folder given, for test_distributed.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback

from tests.integrations.trl.random_runs import random_runs
from tests.integrations.trl.support import (
    EOS,
    HOSTS,
    MIXTURE,
    make_trainer,
    micro_batch,
    ours,
    reward,
    run_loss,
    saved_model,
    scripted_rollouts,
)

RUN = {
    "gradient_accumulation_steps": 2,
    "num_iterations": 2,
    "beta": 0.1,
    "top_entropy_quantile": 0.8,
    "use_adaptive_entropy": True,
    "entropy_target": 5.0,
    "eval_strategy": "steps",
    "eval_steps": 4,
}
RECORDED = {"loss_type": "dppo_tv", "rollout_func": scripted_rollouts, "num_iterations": 2, "logging_steps": 2}
# Whether the embedding is tied, and the modules that FSDP2 gathers together, besides each layer and the rest.
SHARDINGS = {
    "head with the root": (True, []),
    "head alone": (False, ["lm_head"]),
    "as Accelerate does": (False, ["model.norm", "lm_head"]),
    "as Accelerate does when tied": (True, ["model.norm", "model.embed_tokens", "lm_head"]),
}


def reward_on_one_rank(completion_ids, **_):
    return [0.0] * len(completion_ids) if dist.get_rank() else reward(completion_ids)


ONE_RANK_IDLE = {
    "reward_funcs": reward_on_one_rank,
    "rollout_func": scripted_rollouts,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
}


def two_long_prompts(prompts, trainer):
    """Each rank has rollouts of both."""
    rows = range(4 * trainer.accelerator.process_index, 4 * trainer.accelerator.process_index + 4)
    prompt_ids, completion_ids = [[3 + row % 2] * 200 for row in rows], [[2 + row, EOS] for row in rows]
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}


SPREAD = {
    "rollout_func": two_long_prompts,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "beta": 0.1,
}


def trained(trainer):
    trainer.train()
    return {"weights": trainer.model.state_dict(), "history": trainer.state.log_history}


def recorded(folder):
    class LogsOnOneRank(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.is_world_process_zero and state.global_step == 1:
                for name in ("own", "loss", "eval_samples_per_second"):
                    trainer.log({name: 1.0})

    trainer = make_trainer(ours, record_dir=str(folder), **RECORDED)
    trainer.add_callback(LogsOnOneRank())
    return trained(trainer)


def own_batch(trainer):
    return micro_batch(trainer, lengths=(2, 0, 4, 4, 1, 3)) if dist.get_rank() else micro_batch(trainer)


def corrected(host):
    trainer = make_trainer(host, vllm_importance_sampling_mode="token_mask", vllm_importance_sampling_clip_max=1.2)
    trainer.use_vllm = True
    return run_loss(trainer, own_batch(trainer))


def sharded(tied, group):
    """Our gradients under FSDP2, and the mean over the ranks of stock TRL's without it."""
    stock, trainer = (make_trainer(host, saved_model(tie_word_embeddings=tied)) for host in HOSTS)
    inputs = own_batch(stock)
    inputs["advantages"] *= dist.get_rank() == 0  # the second rank has no gradient at all
    expected = run_loss(stock, inputs)[1]
    for gradient in expected.values():
        dist.all_reduce(gradient.div_(2))
    model, mesh = trainer.model, init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, [model.get_submodule(name) for name in group], model):
        if unit:
            fully_shard(unit, mesh=mesh)
    run_loss(trainer, inputs)  # the second pass shows whether the first left the shards in order
    model.zero_grad()
    return {name: gradient.full_tensor() for name, gradient in run_loss(trainer, inputs)[1].items()}, expected


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    # Once the ranks have met, save_pretrained writes on the first alone.
    for tied in (False, True):
        saved_model(tie_word_embeddings=tied)
    saved_model("mixtral", **MIXTURE)
    results = {
        **{seed: random_runs(seed) for seed in map(int, sys.argv[2:])},
        "spread": [trained(make_trainer(host, max_steps=2, **SPREAD)) for host in HOSTS],
        "runs": [trained(make_trainer(host, **RUN)) for host in HOSTS],
        "idle": [trained(make_trainer(host, **ONE_RANK_IDLE)) for host in HOSTS],
        "recorded": recorded(folder / "run"),
        "unlogged": trained(make_trainer(ours, logging_strategy="no", max_steps=1)),
        "corrected": [corrected(host) for host in HOSTS],
        "sharded": {name: sharded(*layout) for name, layout in SHARDINGS.items()},
    }
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
