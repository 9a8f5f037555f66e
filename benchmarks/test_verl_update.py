"""An actor's update through verl's own worker on two ranks, with our engine beside verl's.

The update is one AdamW step of DPPO by `TrainingWorker`, with verl's defaults of FSDP1, gradient checkpointing and
`use_remove_padding`, and with dynamic batches. Each rank is a process with half the threads. The mini-batch is a
workload twice over, with other tokens the second time, and verl's `balance_batch` spreads it over the ranks. Both
contenders must give the same gradient norm.

Without FlashAttention, verl's padding-free row would attend under a mask of its whole length, which is slow only
because this is a CPU. So the rival's attention here runs torch's causal kernel on each sequence of the row.

Memory is the first rank's peak above the weights and the optimiser's state.
"""

import contextlib
import multiprocessing
from functools import partial

import pytest
import torch
import torch.distributed as dist

import rlkernels as rk
from benchmarks import workloads
from benchmarks.harness import machine
from benchmarks.harness.contest import Case, Contender
from benchmarks.harness.results import OURS
from benchmarks.harness.section import Headline, Section

VERL, N_RANKS = "verl", 2
# The workload, and the token budget in its longest sequences.
CASES = {
    f"verl update, {name.lower()}, room for {room}": (workload, room)
    for name, workload in workloads.WORKLOADS.items()
    for room in (1, 2)
}
SECTION = Section(
    "A verl update",
    """
    This is one update by verl's own worker on two FSDP ranks, with dynamic batches and no padding. Each rank has as
    much work as [a whole step](#a-whole-step), and its token budget has room for one or two of the longest sequence.
    """,
    order=16,
    headlines=[
        Headline([label for label in CASES if name in label], f"verl's update, {name}", {VERL: "padding-free verl"})
        for name in map(str.lower, workloads.WORKLOADS)
    ],
)
_workers = {}


def attend_by_sequence(module, query, key, value, _mask, scaling, position_ids, **_):
    starts = (position_ids[0] == 0).nonzero()[1:, 0].tolist()
    sequences = zip(*(each.tensor_split(starts, 2) for each in (query, key, value)), strict=True)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=scaling, enable_gqa=True)
    return torch.cat([attend(*sequence).transpose(1, 2) for sequence in sequences], 1), None


def build(name, folder):
    from transformers import AttentionInterface

    import rlkernels.integrations.verl.plugin
    from tests.integrations.verl.inputs import actor_config
    from tests.integrations.verl.worker import training_worker

    AttentionInterface.register("by_sequence", attend_by_sequence)
    model = {"override_config": {"attn_implementation": "sdpa" if name == OURS else "by_sequence"}}
    settings = {"strategy": "fsdp", "use_dynamic_bsz": True, "use_no_sync_for_gradient_accumulation": False}
    config = actor_config("rlkernels_dppo_tv" if name == OURS else "dppo_tv")
    with rlkernels.integrations.verl.use_fused_engine() if name == OURS else contextlib.nullcontext():
        _workers[name] = training_worker(folder, config, None, model=model, **settings)


def update(name, shares, max_tokens):
    """At a learning rate of 0 every update is the same."""
    from verl.utils import tensordict_utils

    from tests.integrations.verl.worker import as_v1_sends

    sizes = dict.fromkeys(["global_batch_size", "mini_batch_size"], sum(map(len, shares)))
    data = as_v1_sends(shares[dist.get_rank()], temperature=1.0, max_token_len_per_gpu=max_tokens, **sizes)
    return tensordict_utils.get(_workers[name].train_mini_batch(data), "metrics")


def on_all_ranks(function, *arguments):
    threads = torch.get_num_threads()
    dist.broadcast_object_list([function, arguments])
    torch.set_num_threads(max(1, threads // N_RANKS))
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)


def follow(rank, store, threads):
    from tests.integrations.verl.worker import on_the_cpu

    machine.prepare(threads)
    with on_the_cpu(dist.FileStore(store, N_RANKS), rank, N_RANKS):
        while True:
            dist.broadcast_object_list(command := [None, None], src=0)
            command[0](*command[1])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """This process is the first rank, and the others do what it tells them."""
    pytest.importorskip("verl")
    from tests.integrations.verl.worker import on_the_cpu

    store, threads = str(tmp_path_factory.mktemp("ranks") / "store"), max(1, torch.get_num_threads() // N_RANKS)
    with contextlib.ExitStack() as stack:
        processes = multiprocessing.get_context("spawn")
        others = [
            processes.Process(target=follow, args=(rank, store, threads), daemon=True) for rank in range(1, N_RANKS)
        ]
        for process in others:
            process.start()
        stack.enter_context(on_the_cpu(dist.FileStore(store, N_RANKS), 0, N_RANKS))
        stack.callback(_workers.clear)
        for process in others:
            stack.callback(process.terminate)
        yield


def twice(rollouts):
    def other(tokens):
        return [workloads.VOCAB_SIZE + 7 - token for token in tokens]

    return rollouts + [each._replace(prompt=other(each.prompt), completion=other(each.completion)) for each in rollouts]


def inputs_of(rollouts, room):
    from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

    from tests.integrations.verl.updates import as_fields

    fields = as_fields([each[:2] for each in rollouts], [each.advantage for each in rollouts])
    fields["old_log_probs"].fill_(workloads.padded(rollouts).old_logprobs[0, 0])
    lengths = fields["attention_mask"].sum(1)
    shares = get_seqlen_balanced_partitions(calculate_workload(lengths), N_RANKS, equal_size=True)
    return [fields[rows] for rows in shares], room * int(lengths.max())


def load(name, folder):
    if name not in _workers:
        on_all_ranks(build, name, folder)
    return partial(on_all_ranks, update, name)


def check(theirs, expected):
    assert theirs["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("label", CASES)
def test_actor_update(bench, quick, label, request, tmp_path):
    if machine.ON_GPU:
        bench.skip(label, "they run verl's worker on the tests' CPU platform")
    if quick and label != list(CASES)[-1]:
        pytest.skip("a quick run needs only one case")
    request.getfixturevalue("ranks")
    workloads.dense_model(
        **{"hidden_size": 32, "intermediate_size": 32, "head_dim": 8} if quick else {}
    ).save_pretrained(tmp_path)
    workload, room = CASES[label]
    small = twice(workload(scale=1 / 64))
    rollouts = small if quick else twice(workload())
    inputs, batch = inputs_of(rollouts, room), workloads.padded(rollouts)
    # The first update on so long a batch is also compared with the model's own forward.
    metrics = load(OURS, tmp_path)(*inputs)
    counts = {name.replace("_", " "): metrics[f"work/{name}"][0] for name in ("tokens_given", "tokens_run", "calls")}
    counts["distinct tokens"] = len(rk.prefix_tree(batch.input_ids, batch.attention_mask).token_ids)
    contenders = [
        Contender(OURS, partial(load, OURS, tmp_path), "ours"),
        Contender(VERL, partial(load, VERL, tmp_path)),
    ]
    bench(label, Case(inputs, contenders, check, small_inputs=inputs_of(small, room), fresh_memory=True, counts=counts))
