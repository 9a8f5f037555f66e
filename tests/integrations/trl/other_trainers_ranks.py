"""What each of two ranks does with the trainers besides GRPO's, for test_other_trainers_distributed.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback

from tests.integrations.trl import async_support, test_distillation, test_rloo
from tests.integrations.trl.support import HOSTS, ours, reward, run_loss


def reward_on_one_rank(completion_ids, **_):
    return [0.0] * len(completion_ids) if dist.get_rank() else reward(completion_ids)


def trained(trainer):
    class LogsOnOneRank(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1 and state.is_world_process_zero:
                trainer.log({"loss": 1.0})

    trainer.add_callback(LogsOnOneRank())
    trainer.train()
    return {"weights": trainer.model.state_dict(), "history": async_support.history(trainer)}


def sharded(trainer, inputs):
    """One micro-batch's results under FSDP2."""
    mesh, model = init_device_mesh("cpu", (2,)), trainer.model
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    loss, gradients, metrics = run_loss(trainer, inputs)
    return loss, {name: gradient.full_tensor() for name, gradient in gradients.items()}, metrics


def main(folder):
    rloo = {"reward_funcs": reward_on_one_rank, "gradient_accumulation_steps": 2, "num_iterations": 2}
    results = {"rloo": [trained(test_rloo.make_trainer(host, **rloo)) for host in HOSTS]}
    inputs = test_rloo.micro_batch(test_rloo.make_trainer(ours), [0.1, -0.5, 0.0, 0.0, 0.5, -0.1])
    inputs["advantages"] *= dist.get_rank()
    results["sharded rloo"] = [sharded(test_rloo.make_trainer(host), inputs) for host in HOSTS]
    for name, config in (("distillation", {}), ("several teachers", {"several_teachers": True})):
        results[name] = [trained(test_distillation.make_trainer(host, **config)) for host in HOSTS]
    with async_support.without_vllm():
        samples = async_support.rollouts()
        results["async"] = [trained(async_support.make_trainer(host, samples)) for host in HOSTS]
        inputs = async_support.micro_batch(samples[dist.get_rank() :: 5])
        results["sharded async"] = [sharded(async_support.make_trainer(host), inputs) for host in HOSTS]
        dppo = {"loss_type": "dppo_tv", "dppo_top_k": 3, "record_dir": folder / "run"}
        results["dppo"] = trained(async_support.make_trainer(ours, samples, **dppo))
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
