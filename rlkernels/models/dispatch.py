"""Chooses the layout of a batch and its calls, and chooses again if one of them contradicts what we knew."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from rlkernels._checks import check_flag, checked_count
from rlkernels.models import attachments, patches, trials, wrappers
from rlkernels.models.batch import Sequences
from rlkernels.models.distributed import lockstep, replicas
from rlkernels.models.distributed.ranks import Ranks
from rlkernels.models.head import Reader
from rlkernels.models.layers import rotary
from rlkernels.models.layouts import NO_LIMIT, Contradiction, HeadChanged, Layout, Limit, lowest
from rlkernels.models.plan import Call, Forest, plan_padded, plan_rows
from rlkernels.models.probe import Capabilities, Probe
from rlkernels.models.run import Runner, Setup
from rlkernels.models.states import StateReader
from rlkernels.ops.tree.prefix_tree import sort_sequences

_Result = TypeVar("_Result")
# What a call costs by itself, in tokens: reading the weights on a CPU, launches on a GPU, and gathering the shards.
_CPU_CALL_COST, _GPU_CALL_COST, _SHARDED_CALL_FACTOR = 64, 512, 4
# No card has tuned our tree kernel, so we assume that a pair takes it this many times as long as FlashAttention.
_TREE_KERNEL_SLOWDOWN = 2.0
# We cannot keep cuDNN from a checkpoint that runs again in the caller's backward, so we keep its shapes few.
_GPU_WIDTH_MULTIPLE = 128
_GROWTH_BEFORE_COMPARING_AGAIN = 2
PARTIAL = "The model's .grad is partial: zero it before you repeat the step."
_LOST = {
    Layout.ALONE: "scores one sequence at a time",
    Layout.PADDED: "scores a padded batch",
    Layout.PACKED: "scores a packed row but shares no prefix",
    Layout.SHARED: "shares a prefix only within one call",
}


class Partner(NamedTuple):
    """Another model that is to make the same calls."""

    model: nn.Module
    layout: Layout  # its best


class RunOptions(NamedTuple):
    """How a batch is to be run, under the names of the public functions."""

    max_tokens: int | None = None
    savings: bool = True
    float32_head: bool = False
    score_all: bool = True
    with_routers: bool = False
    with_graph: bool = False
    backward_between_calls: bool = False
    partner: Partner | None = None

    @classmethod
    def of_step(
        cls, model: nn.Module, backward: object, max_tokens: int, savings: bool, float32_head: bool, score_all: bool
    ) -> "RunOptions":
        checked_count("max_tokens", max_tokens, least=1)
        if not callable(backward):
            raise TypeError(f"backward must be a function that takes a loss; got {type(backward).__name__}")
        if not torch.is_grad_enabled():
            raise RuntimeError("a step needs gradients, and cannot run under torch.no_grad() or inference mode")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ValueError("model must have a parameter that requires a gradient")
        return cls(max_tokens, savings, float32_head, score_all, with_graph=True, backward_between_calls=True)

    @property
    def leaves_a_graph(self) -> bool:
        return self.with_graph and not self.backward_between_calls

    def check(self) -> None:
        for name in ("savings", "float32_head", "score_all"):
            check_flag(name, getattr(self, name))
        if self.max_tokens is not None:
            checked_count("max_tokens", self.max_tokens, least=1)


def run_batch(model: nn.Module, batch: Sequences, options: RunOptions, run: Callable[[Runner], _Result]) -> _Result:
    """`run` makes the runner's calls. It may be started again, unless it has changed a gradient."""
    options.check()
    if options.with_graph:
        wrappers.check_checkpointing(model)
    with (model_probe := Probe.of(model)).lock:
        kind = frozenset().union(*Ranks.of(model).gather(batch.further.kind))
        known, seen = model_probe.capabilities(model, batch.device, kind), set()
        while True:
            runner = None
            try:
                with patches.without_cudnn_attention():
                    runner = _Dispatch(model, batch, options, model_probe, known).runner()
                with nullcontext() if options.leaves_a_graph else patches.without_cudnn_attention():
                    return run(runner)
            except Contradiction as contradiction:
                model_probe.learn(model, known, contradiction, type(contradiction) in seen)
                seen.add(type(contradiction))
                if runner is not None and runner.changed_gradients:
                    message = f"the model behaved in a new way in the middle of a step: {contradiction}. {PARTIAL}"
                    raise RuntimeError(f"{message} The next call allows for it.") from None
            finally:
                if runner is not None:
                    runner.release()


def run_outside_a_plan(
    model: nn.Module, device: torch.device, float32_head: bool, call: Callable[[Reader], _Result]
) -> _Result:
    """For a call whose layout is the host's. Only the head is ours to get right."""
    check_flag("float32_head", float32_head)
    with (model_probe := Probe.of(model)).lock:
        known, ranks, is_repeated = model_probe.capabilities(model, device), Ranks.of(model), False
        while True:
            reader = model_probe.reader(model, ranks, known, device)._replace(in_float32=float32_head)
            try:
                with ranks.together():
                    return call(reader)
            except HeadChanged as contradiction:
                model_probe.learn(model, known, contradiction, is_repeated)
                is_repeated = True


def best_layout(model: nn.Module, device: torch.device, wanted: Layout) -> Limit:
    """On the sample alone, for a host that lays its batch out itself."""
    with (model_probe := Probe.of(model)).lock:
        return model_probe.best_layout(model, Ranks.of(model), model_probe.capabilities(model, device), device, wanted)


def limit_of_length(model: nn.Module, longest: int) -> Limit:
    """That of a rotary embedding, which no sample is long enough to show."""
    if longest > (limit := rotary.longest_unscaled(model)):
        return Limit(Layout.PADDED, f"its rotary embedding depends on a sequence's length beyond {limit} tokens")
    return NO_LIMIT


def cost_of_a_call(device: torch.device, is_sharded: bool) -> int:
    return (_CPU_CALL_COST if device.type == "cpu" else _GPU_CALL_COST) * (_SHARDED_CALL_FACTOR if is_sharded else 1)


class _Dispatch:
    def __init__(
        self, model: nn.Module, batch: Sequences, options: RunOptions, model_probe: Probe, known: Capabilities
    ) -> None:
        self._model, self._batch, self._options, self._probe, self._known = model, batch, options, model_probe, known
        self._ranks, self._longest_row = Ranks.of(model), _longest_row(model)
        if (partner := options.partner) is not None:
            self._ranks = self._ranks._replace(groups=self._ranks.groups or Ranks.of(partner.model).groups)
            self._longest_row = min(self._longest_row, _longest_row(partner.model))
        self._needs_graph = np.full(len(batch.token_ids), options.with_graph)
        if options.savings and not (options.with_routers or batch.further.indivisible):
            self._needs_graph &= batch.needs_gradient
        is_run = batch.lengths_to_run(whole=options.with_routers) > 0
        if not (options.score_all or options.with_routers):
            is_run &= batch.needs_gradient
        self._sequences = np.flatnonzero(is_run | (bool(batch.further.indivisible) and is_run.any()))
        self._longest = int(batch.lengths[self._sequences].max(initial=0))

    def runner(self) -> Runner:
        model, batch, options, known, ranks = self._model, self._batch, self._options, self._known, self._ranks
        layout = self._layout()
        reader: Reader | StateReader = StateReader()
        if not batch.reads_states:
            reader = self._probe.reader(model, ranks, known, batch.device)._replace(in_float32=options.float32_head)
        is_rounded = layout == Layout.PADDED and batch.device.type == "cuda" and not batch.further.kind
        multiple = _GPU_WIDTH_MULTIPLE if is_rounded and options.leaves_a_graph else 1
        setup = Setup(model, ranks, layout, reader, known.guard, options.with_routers, multiple)
        calls = self._calls(setup, self._needs_graph)
        self._compare(setup, calls)
        if ranks.groups or replicas.is_replicated(model):
            calls = self._in_step(setup, calls)
        # A backward must reach every parameter.
        if not calls or (options.with_graph and not any(call.with_graph for call in calls)):
            calls.append(Call.idle(options.with_graph))
        return Runner(setup, batch, calls)

    def _in_step(self, setup: Setup, calls: list[Call]) -> list[Call]:
        """In the order of all ranks. Under DDP each has its own, which ends in the backward that is synchronised.

        A rank of a sharded model that skips a backward may then wait for that of the others, and they for its forward.
        So each also plans with a graph for every sequence, and the faster way is taken.
        """
        plans = [calls]
        if self._options.with_graph and self._ranks.groups:
            is_whole = all(call.with_graph for call in calls)
            plans.append(calls if is_whole else self._calls(setup, np.ones_like(self._needs_graph)))
        choices = self._ranks.gather([[lockstep.Outline.of(call) for call in plan] for plan in plans])
        kind, slots = lockstep.fastest(choices, cost_of_a_call(self._batch.device, bool(self._ranks.groups)))
        may_cut = setup.layout == Layout.CARRIED and self._batch.further.images is None  # it might part an image
        return lockstep.in_step(plans[kind], slots, may_cut)

    def _layout(self) -> Layout:
        batch, options, known = self._batch, self._options, self._known
        wanted = Layout.SHARED if options.max_tokens is None else Layout.CARRIED
        if len(self._sequences) <= 1 and batch.device.type == "cpu" and not self._ranks.groups:
            return Layout.ALONE  # it has nothing to share or to pad; on a GPU its length would reach cuDNN
        limits = [Limit(wanted), limit_of_length(self._model, self._longest)]
        if not options.savings:
            limits.append(Limit(Layout.PADDED, "the savings are turned off"))
        if batch.further.unpackable:
            limits.append(Limit(Layout.PADDED, f"the batch has further inputs ({', '.join(batch.further.unpackable)})"))
        if self._longest > (limit := self._longest_row):
            limits.append(Limit(Layout.PADDED, f"its attention changes beyond {limit} tokens in a row"))
        if options.partner is not None:
            limits.append(Limit(options.partner.layout, "the other model allows no more"))
        tried = self._probe.best_layout(self._model, self._ranks, known, batch.device, lowest(*limits).layout)
        if self._longest > known.shortest_chunk:
            limits.append(Limit(Layout.PACKED, f"its attention has chunks of {known.shortest_chunk} tokens"))
        layout, reason = lowest(*limits, tried)

        if layout == Layout.ALONE and batch.further.indivisible and len(self._sequences) > 1:
            raise ValueError(
                f"this model must run one sequence at a time, since {reason}; but we cannot divide "
                f"{', '.join(batch.further.indivisible)} among the sequences. Pass one sequence in each call."
            )
        if layout == wanted:
            self._probe.log_once(logging.INFO, "scores each distinct token once, in a prefix tree")
        else:
            self._probe.log_once(logging.WARNING if options.savings else logging.INFO, f"{_LOST[layout]}: {reason}")
        return layout

    def _calls(self, setup: Setup, needs_graph: np.ndarray) -> list[Call]:
        batch, options, layout, sequences = self._batch, self._options, setup.layout, self._sequences
        lengths = batch.lengths_to_run(layout < Layout.PACKED or options.with_routers)
        budget = math.inf if options.max_tokens is None else max(options.max_tokens, lengths[sequences].max(initial=0))
        call_cost = cost_of_a_call(batch.device, bool(self._ranks.groups))
        unshared = Forest(sequences, lengths[sequences], 0 * sequences, needs_graph[sequences])
        if layout == Layout.ALONE:
            by_need = sorted(sequences.tolist(), key=needs_graph.__getitem__)
            return [Call.whole([sequence], lengths, bool(needs_graph[sequence])) for sequence in by_need]
        if batch.further.indivisible:
            if len(sequences) * self._longest > budget:
                raise ValueError(
                    f"max_tokens must be at least {len(sequences) * self._longest} for this batch, which runs in one "
                    f"padded call: we cannot divide {', '.join(batch.further.indivisible)} among the sequences"
                )
            return plan_padded(unshared, math.inf, math.inf)
        if layout == Layout.PADDED:
            return plan_padded(
                unshared, budget, math.inf if self._needs_one_call() else call_cost, setup.width_multiple
            )

        forest = unshared
        if layout >= Layout.SHARED:
            keys = batch.further.sharing_keys(batch.token_ids, batch.columns)
            order, shared = sort_sequences([keys[each][: lengths[each]] for each in sequences])
            forest = Forest(sequences[order], unshared.lengths[order], shared, unshared.needs_graph[order])
            if self._known.takes_varlen:
                forest = forest.without_slight_sharing(_TREE_KERNEL_SLOWDOWN)
        budget = min(budget, self._longest_row)
        return plan_rows(forest, budget, call_cost, layout == Layout.CARRIED, in_step=bool(self._ranks.groups))

    def _needs_one_call(self) -> bool:
        """Wrappers and some adapters expect one forward for each backward."""
        model, options = self._model, self._options
        is_wrapped = replicas.is_replicated(model) or self._ranks.groups or attachments.unproved_adapter(model)
        return not options.savings or bool(options.leaves_a_graph and is_wrapped)

    def _compare(self, setup: Setup, calls: list[Call]) -> None:
        """With the model's own forward on the real batch, if that is much longer than any that has been compared."""
        batch, known = self._batch, self._known
        used = setup.layout
        if used == Layout.CARRIED and not any(call.is_trunk for call in calls):
            used = Layout.SHARED
        if used == Layout.SHARED and not any(call.spans[:, 1].any() for call in calls):
            used = Layout.PACKED
        is_own_forward = used == Layout.ALONE or (used == Layout.PADDED and all(len(call.spans) == 1 for call in calls))
        if is_own_forward or batch.further.indivisible:
            calls = []
        sizes = (self._longest, max(call.n_tokens for call in calls)) if calls else (0, 0)
        before = known.compared.get(used, (0, 0))
        is_due = any(now > _GROWTH_BEFORE_COMPARING_AGAIN * then for now, then in zip(sizes, before, strict=True))
        if self._ranks.any(is_due):
            with trials.unasked(self._model, batch.device, without_noise=known.is_random):
                trials.compare_real_batch(setup, batch, calls, known.tolerance)
            known.compared[used] = max(sizes[0], before[0]), max(sizes[1], before[1])


def _longest_row(model: nn.Module) -> float:
    """Llama 4 sharpens its attention by a token's index in the row, from an index that no small sample reaches."""
    tuned = (vars(module) for module in model.modules() if vars(module).get("attn_temperature_tuning"))
    return min((settings["floor_scale"] - 1 for settings in tuned), default=math.inf)
