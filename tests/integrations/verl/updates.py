"""An actor's update on a tiny model, and what is compared between verl's engine and ours."""

import contextlib
import random
from functools import partial

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils
from verl.utils.metric import reduce_metrics
from verl.workers.config import DistillationConfig, DistillationLossConfig
from verl.workers.utils.padding import no_padding_2_padding

import rlkernels as rk
import rlkernels.integrations.verl.plugin
from rlkernels.integrations.verl import use_fused_engine
from tests.integrations.verl.inputs import MODES, SPECIAL_MODES, actor_config
from tests.integrations.verl.worker import as_legacy_sends, as_v1_sends, padded_fields, training_worker
from tests.models.support import ROLLOUTS, VOCAB, padded

PROMPT_WIDTH = 4
DPPO = rk.DPPO(delta=0.02, delta_high=0.03, ratio_cap=3.0)  # what `actor` is set to
ADVANTAGES = [1.0, 0.0, -1.0, 0.0, 0.5, 2.0, -0.5, 0.0]
# With plain SGD and no clipping, a weight's step is in proportion to its gradient.
SGD = {"optimizer": "SGD", "weight_decay": 0.0, "clip_grad": 1e9}


def rollouts():
    """Eight, with shared prompts, a tool's reply in the first, and a sampler that is far from the model."""
    fields = as_fields([*ROLLOUTS, ([25, 26], [27, 28, 29])], ADVANTAGES)
    fields["response_mask"][0, 2:4] = fields["advantages"][0, 2:4] = 0
    return fields


def groups(n_groups=2, size=4, prompt_length=40, seed=0):
    """Long prompts with short answers, one group after another. Every fourth rollout has no advantage."""
    draw = random.Random(seed)

    def tokens(count):
        return draw.choices(range(2, VOCAB), k=count)

    prompts = [tokens(prompt_length - group) for group in range(n_groups)]
    pairs = [(prompt, tokens(draw.randint(2, 9))) for prompt in prompts for _ in range(size)]
    return as_fields(pairs, [draw.gauss() if row % 4 else 0.0 for row in range(len(pairs))])


def as_fields(pairs, advantages):
    input_ids, attention_mask, mask = padded(pairs)
    width = max(len(prompt) for prompt, _ in pairs)
    live = mask[:, width:].clone()
    sampler = -2 - 4 * torch.rand(live.shape, generator=torch.Generator().manual_seed(0))
    of_responses = {
        "response_mask": live,
        "old_log_probs": sampler,
        "ref_log_prob": sampler + 0.1,
        "advantages": torch.tensor(advantages)[:, None] * live,
    }
    return padded_fields(input_ids, attention_mask, width, **of_responses)


def distinct_tokens(fields):
    """Nothing reads a sequence's last token."""
    sequences = [
        ids[real].tolist() for ids, real in zip(fields["input_ids"], fields["attention_mask"].bool(), strict=True)
    ]
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))})


def actor(folder, fused, loss_mode="rlkernels_dppo_tv", loss=None, micro_batch_size=4, ours=None, **settings):
    config = actor_config(loss_mode, **{"clip_ratio_low": 0.02, "clip_ratio_high": 0.03} | (loss or {}))
    torch.manual_seed(0)
    with use_fused_engine(**ours or {}) if fused else contextlib.nullcontext():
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


def assert_same_update(stock, fused, fields, tolerance=1e-4, without=(), **options):
    """Returns the metrics that only our engine has."""
    before = weights(stock)
    with torch.random.fork_rng([]):  # clip_cov draws its tokens
        expected = update(stock, fields, **options)
    metrics = update(fused, fields, **options)
    step, error = (weights(stock) - before).norm(), (weights(fused) - weights(stock)).norm()
    assert step > 0 and error <= tolerance * step
    expected = {name: value for name, value in expected.items() if name not in without}
    torch.testing.assert_close({name: metrics.pop(name) for name in expected}, expected, rtol=tolerance, atol=1e-6)
    return metrics


def assert_same_distillation(stock, fused, fields, send=as_v1_sends, **settings):
    loss = DistillationLossConfig(**{"loss_mode": "forward_kl_topk", "topk": 5} | settings)
    for worker in (stock, fused):
        configs = worker.loss_fn.keywords | {"distillation_config": DistillationConfig(distillation_loss=loss)}
        worker.set_loss_fn(partial(distillation_ppo_loss, **configs))
    logits = torch.randn((*fields["input_ids"].shape, VOCAB), generator=torch.Generator().manual_seed(0))
    top = (3 * logits).log_softmax(-1).topk(loss.topk)
    fields = fields.clone().update({"teacher_logprobs": top.values, "teacher_ids": top.indices.int()})
    uses_top_k = loss.loss_settings.use_topk
    is_alone = uses_top_k and not (loss.use_task_rewards or loss.use_policy_gradient)
    options = {"distillation_use_topk": uses_top_k, "distillation_only": is_alone, "temperature": 0.8}
    of_own_top_k = ("distillation/overlap_ratio", "distillation/overlap_token_advantage")
    assert_same_update(stock, fused, fields, without=of_own_top_k, send=send, **options)


def assert_as_verl_under_random_settings(folder, seed, rank=0, world_size=1):
    """The anchor's pass, and then an update, on this rank's share of scattered groups."""
    draw = random.Random(seed)
    fields = groups(3, prompt_length=draw.choice([3, 30]), seed=seed)
    fields = fields[draw.sample(range(12), 8)[rank::world_size]]
    if draw.random() < 0.5:
        fields["rollout_is_weights"] = 1 + 0.1 * fields["old_log_probs"]
    if draw.random() < 0.5:
        fields["temperature"] = torch.linspace(0.5, 1.5, len(fields)) + rank
    aggregations = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
    loss = {
        "loss_agg_mode": draw.choice(aggregations),
        "loss_scale_factor": draw.choice([None, 7]),
        "use_kl_loss": draw.random() < 0.3,
        "entropy_coeff": draw.choice([0.0, 0.0, 0.1]),
    }
    budget, send = draw.choice([40, 90]), draw.choice([as_v1_sends, as_legacy_sends])
    workers = pair(
        folder,
        draw.choice(MODES + SPECIAL_MODES),
        loss=loss,
        model={"use_remove_padding": draw.random() < 0.7, "enable_gradient_checkpointing": draw.random() < 0.5},
        strategy=draw.choice(["fsdp", "fsdp2"]),
        use_no_sync_for_gradient_accumulation=draw.random() < 0.5,
        use_dynamic_bsz=draw.random() < 0.5,
        max_token_len_per_gpu=budget,
        infer_max_token_len_per_gpu=budget,
        micro_batch_size=draw.choice([1, 2]),
    )
    temperature = {} if "temperature" in fields else {"temperature": 0.8}
    for expected, got in zip(*(infer(worker, fields, send, **temperature) for worker in workers), strict=True):
        torch.testing.assert_close(got, expected * fields["response_mask"][:, : got.shape[1]])
    options = {"mini_batch_size": draw.choice([4, 8]), "dataloader_kwargs": {"shuffle": draw.random() < 0.5}}
    options |= temperature | {"calculate_entropy": bool(loss["entropy_coeff"])}
    # verl takes this deviation from a difference of squares, which is all rounding where the weights are alike.
    assert_same_update(*workers, fields, without=["rollout_corr/rollout_is_std"], send=send, **options)
