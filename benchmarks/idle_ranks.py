"""Simulates a step on 8 to 256 ranks, with and without `group=`: `python -m benchmarks.idle_ranks`.

No model runs. The deal, each rank's plan and their merging are the real ones, and a call takes what the planner assumes
for a model of 8B parameters on a GPU: its tokens and its attention, three times as much with a backward, and under
sharding at least the time of its gathers. Reducing the gradients and moving the rollouts are left out.

Without `group=`, each rank has an equal number of shuffled rollouts, as TRL deals them. The budget is 1.25 times the
longest sequence, and 40% of the groups have equal rewards. Lengths are spread evenly in the logarithm. A cell has the
share of the time that ranks wait, and the step's time over that of the distinct tokens spread evenly.
"""

from collections.abc import Callable

import numpy as np
import torch

from rlkernels.models.dispatch import cost_of_a_call
from rlkernels.models.distributed import lockstep
from rlkernels.models.distributed.deal import deal, deal_in_rounds
from rlkernels.models.plan import BACKWARD_COST, Call, Forest, forward_cost, plan_rows

RANKS = 8, 32, 64, 256
SEEDS = range(3)
Group = tuple[list[int], list[int]]  # each sequence's length, and how much of it the one before has too


def between(random: np.random.Generator, low: int, high: int) -> int:
    return int(np.exp(random.uniform(np.log(low), np.log(high))))


def answers(random: np.random.Generator, prompt: int, shortest: int, longest: int, count: int) -> Group:
    return [prompt + between(random, shortest, longest) for _ in range(count)], [0, *[prompt] * (count - 1)]


def maths(random: np.random.Generator) -> Group:
    return answers(random, between(random, 150, 250), 1000, 8000, count=16)


def long_prompt(random: np.random.Generator) -> Group:
    return answers(random, between(random, 6000, 10_000), 500, 2000, count=8)


def agent(random: np.random.Generator) -> Group:
    """Eight rollouts of 4 to 32 turns. A turn is a sample of its own, since the template drops earlier reasoning."""
    context, lengths, shared = between(random, 4000, 12_000), [], []
    for rollout in range(8):
        history, fork = context, context if rollout else 0
        for _ in range(between(random, 4, 32)):
            lengths.append(history + between(random, 400, 1600))
            shared.append(fork)
            history, fork = history + between(random, 500, 6000), history
    return lengths, shared


WORKLOADS = {"Maths": (maths, 512), "Long prompt": (long_prompt, 512), "Agent": (agent, 256)}  # and a step's groups


def rollouts(group: Callable[[np.random.Generator], Group], n_groups: int, random: np.random.Generator) -> Forest:
    groups = [group(random) for _ in range(n_groups)]
    lengths, shared = map(np.concatenate, zip(*groups, strict=True))
    needs_graph = np.repeat(random.random(n_groups) >= 0.4, [len(each) for each, _ in groups])
    return Forest(np.arange(len(lengths)), lengths, shared, needs_graph)


def simulate(forest: Forest, n_ranks: int, is_sharded: bool, is_pooled: bool) -> tuple[float, float]:
    """The share of idle time, and the time over the floor."""
    call_cost, budget = cost_of_a_call(torch.device("cuda"), is_sharded), int(1.25 * forest.lengths.max())

    def plan(part: Forest, may_hold: bool = True) -> list[Call]:
        return plan_rows(part, budget, call_cost, may_hold, is_sharded)

    if not is_pooled:
        ranks = np.random.default_rng(0).permutation(len(forest.lengths)) % n_ranks
    else:
        ranks = deal_in_rounds(forest, n_ranks, plan) if is_sharded else deal(forest, n_ranks)
    shares = [forest.subset(np.flatnonzero(ranks == rank)) for rank in range(n_ranks)]

    if is_sharded:
        choices = [[plan(share), plan(share._replace(needs_graph=share.lengths > 0))] for share in shares]
        outlines = [[list(map(lockstep.Outline.of, calls)) for calls in plans] for plans in choices]
        kind, slots = lockstep.fastest(outlines, call_cost)
        by_rank = [lockstep.in_step(plans[kind], slots, may_cut=True) for plans in choices]
        step = sum(max(busy(call, call_cost) for call in together) for together in zip(*by_rank, strict=True))
    else:
        by_rank = [plan(share) for share in shares]
        step = max(sum(map(busy, calls)) for calls in by_rank)
    working = sum(busy(call) for calls in by_rank for call in calls)
    floor = (forward_cost(forest.shared, forest.lengths) * (1 + BACKWARD_COST * forest.needs_graph)).sum()
    return 1 - working / (step * n_ranks), step * n_ranks / floor


def busy(call: Call, at_least: int = 0) -> float:
    return max(call.cost, at_least) * (1 + BACKWARD_COST * call.with_graph)


def main() -> None:
    print("| Workload | Ranks | DDP | DDP with `group` | Sharded | Sharded with `group` |\n|---|---|---|---|---|---|")
    for name, (group, n_groups) in WORKLOADS.items():
        forests = [rollouts(group, n_groups, np.random.default_rng(seed)) for seed in SEEDS]
        for n_ranks in RANKS:
            cells = []
            for is_sharded, is_pooled in ((False, False), (False, True), (True, False), (True, True)):
                idle, time = np.mean([simulate(forest, n_ranks, is_sharded, is_pooled) for forest in forests], 0)
                cells.append(f"{idle:.0%}, {time:.2f}×")
            print(f"| {name} | {n_ranks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
