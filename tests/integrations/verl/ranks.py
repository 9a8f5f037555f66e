"""A script: verl's engine and ours, each sharded over two ranks."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions

import rlkernels as rk
from rlkernels.integrations.verl._batches import GroupSampler
from tests.integrations.verl import pictures
from tests.integrations.verl.updates import (
    DPPO,
    actor,
    assert_as_verl_under_random_settings,
    assert_same_distillation,
    assert_same_update,
    distinct_tokens,
    drift_tokens,
    groups,
    pair,
    rollouts,
    update,
)
from tests.integrations.verl.worker import PADDED, as_legacy_sends, on_the_cpu
from tests.models import vision


def check_groups_that_verl_has_scattered(model, rank):
    fields = groups(4)
    rows = get_seqlen_balanced_partitions(fields["attention_mask"].sum(1).tolist(), 2, equal_size=True)[rank]
    for strategy in ("fsdp", "fsdp2"):
        workers = pair(model, strategy=strategy, use_dynamic_bsz=True, max_token_len_per_gpu=50)
        metrics = assert_same_update(*workers, fields[rows], mini_batch_size=16)
        assert metrics["work/tokens_given"] == fields["attention_mask"].sum()
        assert metrics["work/tokens_run"] <= 1.15 * distinct_tokens(fields), (strategy, metrics)

    # The ranks hold the groups in opposite orders and have seeds of their own, yet they shuffle the groups alike.
    uids, by_rank = list("aabbccddee")[:: 1 - 2 * rank], [None, None]
    dist.all_gather_object(by_rank, [uids[row] for row in GroupSampler(uids, seed=rank)])
    assert by_rank[0] == by_rank[1] != sorted(uids)


def check_images_on_one_rank_alone(folder, rank):
    family = "qwen3_vl" if pictures.HAS_REWRITES else "qwen3_5"
    (model := vision.MODELS[family]()).save_pretrained(folder)  # only the first rank writes
    dist.barrier()
    fields, images = pictures.with_images(family, model)

    def gradient_norm(worker, rows):
        return update(worker, fields[rows], as_legacy_sends, multi_modal_inputs=[images[row] for row in rows])[
            "grad_norm"
        ]

    # On a newer Transformers verl's engine cannot build these, so ours stands in, with an image on each rank.
    uneven, even = ([0, 1, 2, 4], [0, 1, 6, 7]) if rank == 0 else ([6, 7, 6, 7], [2, 4, 6, 7])
    fused, rival = actor(folder, True), actor(folder, not pictures.HAS_REWRITES, model=PADDED)
    assert gradient_norm(fused, uneven) == pytest.approx(gradient_norm(rival, even), rel=1e-4)


def run(rank, model, folder):
    torch.set_num_threads(1)
    with on_the_cpu(dist.FileStore(str(folder / "store"), 2), rank, 2):
        fields = rollouts()
        # Only the first rank has sequences without an advantage, and one of its micro-batches has nothing else.
        own = fields[[1, 3, 7, 0] if rank == 0 else [2, 4, 5, 6]]
        for strategy in ("fsdp", "fsdp2"):
            assert_same_update(*pair(model, micro_batch_size=2, strategy=strategy), own)

        for seed in range(100, 102):
            assert_as_verl_under_random_settings(model, seed, rank, 2)
        check_groups_that_verl_has_scattered(model, rank)
        check_images_on_one_rank_alone(folder / "qwen", rank)

        # Only the first rank has an input besides its tokens.
        stretched = own.clone().set("position_ids", own["position_ids"] * (2 - rank))
        assert_same_update(*pair(model, micro_batch_size=2, model=PADDED), stretched)

        worker = actor(model, True, ours={"record_dir": folder / "run"}, micro_batch_size=2, lr=0.0)
        expected = rk.drift_stats(*drift_tokens(worker, fields), dppo=DPPO).to_dict()
        metrics = update(worker, own, mini_batch_size=4)
        assert {name: metrics[f"drift/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)

        # Ulysses exchanges heads inside FlashAttention, so under SDPA each half of the row attends within itself, in
        # both engines. What this checks is the slicing and the gathering around the head.
        sliced = pair(model, ulysses_sequence_parallel_size=2)
        metrics = assert_same_update(*sliced, fields.set("temperature", torch.linspace(0.5, 1.5, 8)))
        assert rank == 1 or metrics["drift/n_loss_tokens"] == fields["response_mask"].sum()
        assert_same_distillation(*sliced, rollouts(), use_policy_gradient=False)

        if pictures.HAS_REWRITES:  # verl slices such a model's row only after its embedding
            fields, images = pictures.with_images("qwen3_vl", vision.MODELS["qwen3_vl"]())
            sliced = [actor(folder / "qwen", fused, ulysses_sequence_parallel_size=2) for fused in (False, True)]
            assert_same_update(*sliced, fields, send=as_legacy_sends, multi_modal_inputs=images)


if __name__ == "__main__":
    # A fork spares each rank the imports, which take longer than the checks.
    torch.multiprocessing.start_processes(run, tuple(map(Path, sys.argv[1:])), nprocs=2, start_method="fork")
