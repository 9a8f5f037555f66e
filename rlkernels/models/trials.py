"""Compares layouts with the model's own forward: on a few made-up tokens, and on a sequence of the real batch."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkernels.models import patches, wrappers
from rlkernels.models.batch import Sequences
from rlkernels.models.distributed.lockstep import Outline, in_step, merge
from rlkernels.models.images import Images
from rlkernels.models.layers.attention import Row
from rlkernels.models.layouts import Layout, Unsupported
from rlkernels.models.plan import Call
from rlkernels.models.run import Runner, Setup

# The sample has a long sequence, a short one that branches off it, and a stranger that comes first in a packed row.
_LONG, _SHORT, _STRANGER = range(3)
_LENGTHS, _FORK = (13, 10, 3), 3
_COMPARED_IDS, _COMPARED_POSITIONS = 64, 256
# Of the relative error of the logits. Deep attention in half precision has under 3 roundings, and float32 has its sums.
_ROUNDINGS, _LEAST_TOLERANCE = 5, 1e-4
_MOST_ROUNDINGS = 15  # of a model that is seen to amplify its own
# Rounding may send a token to another expert, so the worst positions are left out of the mean.
_COUNTED_IN_HALF, _COUNTED_IN_FLOAT32 = 0.9, 0.98
_BANNED_LOGIT = -1e4
_MISMATCH = {
    Layout.PADDED: ("padding changes its logits", Layout.ALONE),
    Layout.PACKED: ("its logits change in a packed row", Layout.PADDED),
    Layout.SHARED: ("its logits change behind a shared prefix", Layout.PACKED),
    Layout.CARRIED: ("its logits change behind a prefix of an earlier call", Layout.SHARED),
}
_compiler_stance = threading.RLock()  # it is the whole process's, and is put back as it was found


@contextmanager
def unasked(model: nn.Module, device: torch.device, without_noise: bool) -> Iterator[None]:
    """For calls that the user did not ask for: no graph, no compilation, and no change of the random state."""
    devices = wrappers.accelerators(model, device)
    with (
        _compiler_stance,
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices, device_type=(devices or [device])[0].type),
        patches.turned_off("training", model.modules() if without_noise else ()),
        patches.turned_off("gradient_checkpointing", model.modules()),
    ):
        try:
            yield
        finally:
            torch.clear_autocast_cache()


class Sample:
    """Its methods need `unasked`."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        ids = wrappers.sample_ids(setup.model, 3 * max(_LENGTHS)).view(-1, 3).T.contiguous().numpy()
        ids[_SHORT, :_FORK] = ids[_LONG, :_FORK]
        ids[_STRANGER, 0] = ids[_STRANGER, -1]  # in a tiny vocabulary, neighbouring ids of the sample are equal
        self._setup = setup
        self._batch = Sequences.of([row[:length] for row, length in zip(ids, _LENGTHS, strict=True)], device)
        self._own: dict[int, Tensor] = {}
        self.row: Row | None = None  # the last one that was packed

    def examine(self) -> tuple[bool, float]:
        """Whether the model draws random numbers, and the tolerance that its precision needs."""
        model, tolerance = self._setup.model, _LEAST_TOLERANCE

        def note_precision(_module: nn.Module, _inputs: Any, output: Any) -> None:
            nonlocal tolerance  # only its layers can tell, since a wrapper may autocast inside
            if isinstance(output, Tensor) and output.is_floating_point():
                dtype = torch.float16 if output.dtype == torch.float32 and uses_tf32(output.device) else output.dtype
                tolerance = max(tolerance, _ROUNDINGS * torch.finfo(dtype).eps)

        devices = wrappers.accelerators(model, self._batch.device)
        before, hooks = wrappers.random_state(devices), []
        try:
            hooks += [module.register_forward_hook(note_precision) for module in model.modules()]
            own = self._alone(_SHORT)
        finally:
            for hook in hooks:
                hook.remove()
        is_random = self._setup.ranks.any(wrappers.random_state(devices) != before)
        self._own = {} if is_random else own
        return is_random, tolerance

    def try_layout(self, layout: Layout, tolerance: float) -> None:
        """Raises `Unsupported` on every rank if it is not exact on one."""
        self._own |= self._alone(*{_LONG, _SHORT} - self._own.keys())
        if layout == Layout.PADDED:
            logits = self._run(layout, [self._whole(layout, _LONG, _SHORT)])
        elif layout == Layout.PACKED:
            logits = self._packed(tolerance)
        else:
            logits = self._run(layout, self._sharing(layout))
        agrees = _agree(self._setup, logits, self._own, lambda: self._alone(_LONG, _SHORT), tolerance)
        _require(self._setup, agrees, *_MISMATCH[layout])

    def _packed(self, tolerance: float) -> dict[int, Tensor]:
        """A tolerance that suits half precision would let a small leak pass, so these two tests are exact."""
        call = self._whole(Layout.PACKED, _STRANGER, _LONG, _SHORT)
        # Any path from one sequence to another carries a NaN along.
        with _changed_embeddings(self._setup, lambda embeddings: embeddings[:, : call.spans[0, 2]].fill_(torch.nan)):
            logits = self._run(Layout.PACKED, [call])
            is_sealed = not (logits[_LONG].isnan().any() or logits[_SHORT].isnan().any())
            _require(self._setup, is_sealed, "it mixes tokens outside attention, in a way that we do not know")
            in_row_order = torch.arange(call.n_tokens, device=self._batch.device)[None]
            moved = self._run(Layout.PACKED, [call], position_ids=in_row_order)
        if self._setup.ranks.any(torch.equal(moved[_SHORT], logits[_SHORT])):
            _require(self._setup, self._encodes_no_place(tolerance), "it does not read position_ids")
        return logits

    def _encodes_no_place(self, tolerance: float) -> bool:
        """Whether a sequence's first token gets the same queries, keys and values at two places in the row.

        They show a positional encoding at its full size, of which the logits may keep less than their rounding.
        """
        call, seen = self._whole(Layout.PACKED, _STRANGER, _LONG, _STRANGER), list[Tensor]()

        def guard(runner: Runner) -> AbstractContextManager[Any]:
            assert runner.last_row is not None
            runner.last_row.attention_inputs = seen
            return self._setup.guard(runner)

        _logits(Runner(self._setup._replace(layout=Layout.PACKED, guard=guard), self._batch, [call]))
        twins = ((states[:, :, 0].float(), states[:, :, -call.spans[-1, 2]].float()) for states in seen)
        return not any((first - last).norm() > tolerance / _ROUNDINGS * first.norm() for first, last in twins)

    def _sharing(self, layout: Layout) -> list[Call]:
        stranger, long, short = self._whole(layout, _STRANGER, _LONG, _SHORT).spans
        short[1] = _FORK
        if layout == Layout.SHARED:
            return [Call(np.stack([stranger, long, short]), False)]
        long[1] = _FORK
        trunk = Call(np.array([[_LONG, 0, _FORK]]), False, continued=np.array([_LONG, _SHORT]))
        return [trunk, Call(np.stack([long, short]), False, depth=1)]

    def _alone(self, *sequences: int) -> dict[int, Tensor]:
        return self._run(Layout.ALONE, [self._whole(Layout.ALONE, sequence) for sequence in sequences])

    def _whole(self, layout: Layout, *sequences: int) -> Call:
        return Call.whole(sequences, self._batch.lengths_to_run(layout < Layout.PACKED), with_graph=False)

    def _run(self, layout: Layout, calls: list[Call], **overrides: Tensor) -> dict[int, Tensor]:
        runner = Runner(self._setup._replace(layout=layout), self._batch, calls)
        logits = _logits(runner, **overrides)
        self.row = runner.last_row or self.row
        return logits


def compare_real_batch(setup: Setup, batch: Sequences, calls: list[Call], tolerance: float) -> None:
    """Compares the sequence that the plan moves furthest, and the longest. It needs `unasked`."""
    paths = _paths(calls)
    furthest = _furthest_moved(paths, setup.layout, batch.further.images)
    longest = max(paths, key=lambda sequence: len(batch.token_ids[sequence]), default=None)
    if furthest is not None and longest is not None and len(batch.token_ids[longest]) == len(batch.token_ids[furthest]):
        longest = None
    for sequence in (furthest, longest):
        _compare(setup, batch, sequence, [] if sequence is None else paths[sequence], tolerance)


def _compare(setup: Setup, batch: Sequences, sequence: int | None, in_place: list[Call], tolerance: float) -> None:
    """Runs it in its place and alone. A rank without a sequence keeps the others company."""
    alone = [] if sequence is None else [Call.whole([sequence], batch.lengths, with_graph=False)]
    # The last source decides how much of a sequence runs, and the others cost only time and memory here.
    sources = [each[-1:] for each in batch.sources]
    if sequence is not None:
        scored = batch.sources[sequence]
        sources[sequence] = scored[:: -max(1, -(-len(scored) // _COMPARED_POSITIONS))][::-1]

    def run(layout: Layout, chosen: list[Call]) -> dict[int, Tensor]:
        slots = merge(setup.ranks.gather([Outline.of(call) for call in chosen]))
        runner = Runner(setup._replace(layout=layout), batch._replace(sources=sources), in_step(chosen, slots))
        return _logits(runner)

    run_alone = functools.partial(run, Layout.ALONE, alone)
    agrees = _agree(setup, run(setup.layout, in_place), run_alone(), run_alone, tolerance)
    reason, at_best = _MISMATCH[min(setup.layout, Layout.PACKED)]
    _require(setup, agrees, f"on a real batch, {reason}", at_best)


def _paths(calls: list[Call]) -> dict[int, list[Call]]:
    """For each sequence that ends in no trunk, the calls that lead to it, without a graph."""
    chain: list[Call] = []
    paths: dict[int, list[Call]] = {}
    for call in calls:
        chain = [*chain[: call.depth], call._replace(with_graph=False)]
        paths |= dict.fromkeys(() if call.is_trunk else call.spans[:, 0].tolist(), chain)
    return paths


def _furthest_moved(paths: dict[int, list[Call]], layout: Layout, images: Images | None) -> int | None:
    """One with an image or a held trunk comes first."""
    ranks = {}
    for call in {id(chain): chain[-1] for chain in paths.values()}.values():
        sequences, starts, ends = call.spans.T
        if layout == Layout.PADDED:
            distances = ends.max() - ends + np.arange(len(ends)) / len(ends)
        else:
            distances = np.abs((ends - starts).cumsum() - ends)
        for sequence, distance, end in zip(sequences.tolist(), distances.tolist(), ends.tolist(), strict=True):
            ranks[sequence] = bool(images and images.by_sequence[sequence]), call.depth > 0, distance, end
    return max(ranks, key=ranks.__getitem__, default=None)


def _logits(runner: Runner, **overrides: Tensor) -> dict[int, Tensor]:
    """By sequence, some of the logits at each of its sources."""
    ids = wrappers.sample_ids(runner.setup.model, _COMPARED_IDS).unique()
    by_sequence: dict[int, Tensor] = {}
    for call in runner.calls:
        targets, result, _, _ = runner.forward(call, lambda readout, _: (readout.logits(ids),), False, **overrides)
        if result is not None:
            by_sequence |= dict(zip(targets.sequences.tolist(), result[0].split(targets.counts.tolist()), strict=True))
    return by_sequence


@contextmanager
def _changed_embeddings(setup: Setup, change: Callable[[Tensor], object]) -> Iterator[None]:
    """`change` works in place, and only on this thread's calls."""
    thread = threading.get_ident()

    def hook(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> None:
        if threading.get_ident() == thread:
            change(embeddings)

    with wrappers.causal_lm(setup.model).get_input_embeddings().register_forward_hook(hook):
        yield


def _agree(
    setup: Setup,
    logits: dict[int, Tensor],
    own: dict[int, Tensor],
    run_alone: Callable[[], dict[int, Tensor]],
    tolerance: float,
) -> bool:
    """A deep delta rule amplifies rounding, so a layout may move the logits as far as one rounding of the input."""
    is_half, rounding = tolerance > _LEAST_TOLERANCE, tolerance / _ROUNDINGS

    def error_of(others: dict[int, Tensor]) -> float:
        return max((_error(others[sequence], own[sequence], is_half) for sequence in own), default=0.0)

    def nudge(embeddings: Tensor) -> None:
        embeddings[..., 0::2] *= 1 + rounding
        embeddings[..., 1::2] *= 1 - rounding

    error = error_of(logits)
    if setup.ranks.any(is_half and tolerance < error <= _MOST_ROUNDINGS * rounding):
        with _changed_embeddings(setup, nudge):
            tolerance = min(max(tolerance, error_of(run_alone())), _MOST_ROUNDINGS * rounding)
    return error <= tolerance


def _error(logits: Tensor, own: Tensor, is_half: bool) -> float:
    # What is not a number in the model's own forward says nothing about a layout.
    rows, allowed = ~own.isnan().any(1), ~(own <= _BANNED_LOGIT).any(0)
    logits, own = (x[rows][:, allowed] for x in (logits, own))
    if not own.numel():
        return 0.0
    # A softmax ignores a common offset, which therefore counts only by its own rounding.
    errors = (logits - own).std(1, correction=0)
    size = own.std(1, correction=0).mean() + own.mean(1).abs().mean() / (2 * _ROUNDINGS)
    share = _COUNTED_IN_HALF if is_half else _COUNTED_IN_FLOAT32
    counted = errors.sort().values[: math.ceil(share * len(errors))]
    return float((counted.mean() / size).nan_to_num(0.0, math.inf)) if errors.isfinite().all() else math.inf


def _require(setup: Setup, holds: bool, reason: str, at_best: Layout = Layout.PADDED) -> None:
    if setup.ranks.any(not holds):
        raise Unsupported(reason, at_best)


def uses_tf32(device: torch.device) -> bool:
    """It has the digits of float16. Reading the older `allow_tf32` raises once the newer setting has been used."""
    if device.type != "cuda":
        return False
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.get_float32_matmul_precision() != "highest" if newer is None else newer == "tf32"
