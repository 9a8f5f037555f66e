"""An actor's update on a tiny model, and what is compared between verl's engine and ours."""

import contextlib

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from verl.utils import tensordict_utils
from verl.utils.metric import reduce_metrics
from verl.workers.utils.padding import no_padding_2_padding

import rlkernels as rk
import rlkernels.integrations.verl.plugin
from rlkernels.integrations.verl import use_fused_engine
from tests.integrations.verl.inputs import actor_config
from tests.integrations.verl.worker import as_v1_sends, padded_fields, training_worker
from tests.models.support import ROLLOUTS, padded

PROMPT_WIDTH = 4
DPPO = rk.DPPO(delta=0.02, delta_high=0.03, ratio_cap=3.0)  # what `actor` is set to
ADVANTAGES = [1.0, 0.0, -1.0, 0.0, 0.5, 2.0, -0.5, 0.0]
# With plain SGD and no clipping, a weight's step is in proportion to its gradient.
SGD = {"optimizer": "SGD", "weight_decay": 0.0, "clip_grad": 1e9}


def rollouts():
    """Eight, with shared prompts, a tool's reply in the first, and a sampler that is far from the model."""
    input_ids, attention_mask, mask = padded([*ROLLOUTS, ([25, 26], [27, 28, 29])])
    live = mask[:, PROMPT_WIDTH:].clone()
    live[0, 2:4] = 0
    sampler = -2 - 4 * torch.rand(live.shape, generator=torch.Generator().manual_seed(0))
    of_responses = {
        "response_mask": live,
        "old_log_probs": sampler,
        "ref_log_prob": sampler + 0.1,
        "advantages": torch.tensor(ADVANTAGES)[:, None] * live,
    }
    return padded_fields(input_ids, attention_mask, PROMPT_WIDTH, **of_responses)


def actor(folder, fused, loss_mode="rlkernels_dppo_tv", loss=None, record_dir=None, micro_batch_size=4, **settings):
    config = actor_config(loss_mode, **{"clip_ratio_low": 0.02, "clip_ratio_high": 0.03} | (loss or {}))
    torch.manual_seed(0)
    with use_fused_engine(record_dir) if fused else contextlib.nullcontext():
        return training_worker(folder, config, micro_batch_size, **{"lr": 0.1, "optimizer": SGD} | settings)


def pair(folder, loss_mode="dppo_tv", **settings):
    """verl's engine with its own loss, and ours with ours."""
    return actor(folder, False, loss_mode, **settings), actor(folder, True, f"rlkernels_{loss_mode}", **settings)


def update(worker, fields, send=as_v1_sends, mini_batch_size=8, **settings):
    """The metrics that the trainer logs, without those of time and memory."""
    if "temperature" not in fields:
        settings = {"temperature": 1.0} | settings
    data = send(fields, global_batch_size=mini_batch_size, mini_batch_size=mini_batch_size, **settings)
    output = worker.train_mini_batch(data)  # None on all but the first rank of a sequence-parallel group
    metrics = {} if output is None else reduce_metrics(tensordict_utils.get(output, "metrics"))
    return {name: float(value) for name, value in metrics.items() if not name.startswith(("perf/", "mfu"))}


def infer(worker, fields, send=as_v1_sends, **settings):
    """The log-probs and the entropy of the responses."""
    data = send(fields, compute_loss=False, calculate_entropy=True, **settings)
    output = worker.infer_batch(data)
    return [no_padding_2_padding(output[name], data) for name in ("log_probs", "entropy")]


def drift_tokens(worker, fields):
    logprobs = infer(worker, fields, temperature=1.0)[0]
    return logprobs, fields["old_log_probs"], fields["advantages"], fields["response_mask"]


def weights(worker):
    module = worker.engine.module
    with FullyShardedDataParallel.summon_full_params(module):
        return torch.cat(
            [(x.full_tensor() if isinstance(x, DTensor) else x).detach().flatten() for x in module.parameters()]
        )


def assert_same_update(stock, fused, fields, tolerance=1e-4, **options):
    """Returns the metrics that only our engine has."""
    before = weights(stock)
    expected, metrics = update(stock, fields, **options), update(fused, fields, **options)
    step, error = (weights(stock) - before).norm(), (weights(fused) - weights(stock)).norm()
    assert step > 0 and error <= tolerance * step
    torch.testing.assert_close({name: metrics.pop(name) for name in expected}, expected, rtol=tolerance, atol=1e-6)
    return metrics
