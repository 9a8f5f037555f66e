"""Runs one case: each turn of a contender becomes a benchmark, and each rival must agree with ours."""

import copy
import gc
import itertools
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.stats import Stats
from torch import Tensor

from benchmarks.harness import machine
from benchmarks.harness.results import OURS, Figures, Result, Role

NEEDS_GPU = "" if machine.ON_GPU else "needs a GPU"
_USABLE_SHARE_OF_MEMORY = 0.6


@dataclass(frozen=True)
class Contender:
    name: str
    load: Callable[[], Callable[..., Any]]  # imports what it needs, and gives a function of the case's inputs
    role: Role = "rival"
    skip: str = ""  # why it does not run here
    needs_bytes: float = 0  # roughly, where that is much
    static: bool = False  # compiled for one shape, so it cannot warm up on a smaller one
    before: Callable[[], object] = lambda: None  # untimed, ahead of every call


def ours(step: Callable[..., Any], name: str = OURS, **options: Any) -> Contender:
    return Contender(name, lambda: step, "ours", **options)


def rival(name: str, step: Callable[..., Any], **options: Any) -> Contender:
    return Contender(name, lambda: step, "rival", **options)


def floor(name: str, step: Callable[..., Any], **options: Any) -> Contender:
    return Contender(name, lambda: step, "floor", **options)


@dataclass(frozen=True)
class Case:
    inputs: tuple[Any, ...]
    contenders: Sequence[Contender]  # the first is ours, which the others must agree with
    check: Callable[[Any, Any], None] | None  # asserts that their digest agrees with ours; None if there is no rival
    digest: Callable[[Any], Any] = lambda output: output  # a small part of an output that is too large to keep
    small_inputs: tuple[Any, ...] | None = None  # to warm up on, where a call on a CPU takes seconds and none is spare
    fresh_memory: bool = False  # every call starts with no free pages to reuse
    output_bytes: int = 0  # left out of the peak
    counts: dict[str, float] = field(default_factory=dict)  # further columns, such as "tokens given" and "tokens run"


def assert_near(theirs: Tensor, expected: Tensor, tolerance: float) -> None:
    """In norm: single elements of a half-precision gradient differ by far more."""
    assert theirs.shape == expected.shape, f"shape {list(theirs.shape)} for {list(expected.shape)}"
    error = ((theirs.double() - expected.double()).norm() / expected.double().norm()).item()
    assert error <= tolerance, f"relative error {error:.2g}, above {tolerance:g}"


def run(benchmark: BenchmarkFixture, label: str, case: Case, least_calls: int, seconds: float) -> Result:
    """The contenders take `least_calls` turns each, in rotation, so that a slow spell of the machine hits them alike.

    A rival's failure is noted, so that the others still run. One of ours is raised.
    """
    torch.compiler.reset()
    # A fixture times only once, so the later turns get copies of it.
    timers = itertools.chain([benchmark], map(copy.copy, itertools.repeat(copy.copy(benchmark))))
    test_name, entries, figures, digests = benchmark.fullname, {}, {}, []
    try:
        for turn, contender in itertools.product(range(least_calls), case.contenders):
            name = contender.name
            if turn == 0 and (reason := _reason_to_skip(contender)):
                figures[name] = Figures(contender.role, note=reason)
            if name in figures:
                continue
            try:
                if turn == 0:
                    entries[name] = _Entry(contender, case, digests)
                timer = next(timers)
                timer.group, timer.name = label, f"{name}, turn {turn + 1}"
                timer.fullname = f"{test_name}::{timer.name}"
                entries[name].take_turn(timer, seconds / least_calls)
            except Exception as error:
                if contender.role != "rival":
                    raise
                figures[name] = _failure(error)
    finally:
        gc.unfreeze()
    names = (contender.name for contender in case.contenders)
    return Result({name: figures.get(name) or entries[name].figures() for name in names}, case.counts)


def _reason_to_skip(contender: Contender) -> str:
    gc.collect()  # the last contender's tensors may hang in a cycle
    is_too_large = contender.needs_bytes > _USABLE_SHARE_OF_MEMORY * machine.free_bytes()
    return contender.skip or (f"would need {contender.needs_bytes / 1e9:.0f} GB" if is_too_large else "")


class _Entry:
    """A contender that is loaded and warm. Its first call has its memory measured and its result checked."""

    def __init__(self, contender: Contender, case: Case, digests: list[Any]) -> None:
        self._contender, self._case, self._digests, self._times = contender, case, digests, Stats()
        self._step, self._outputs, self._peaks = contender.load(), [], []
        self._is_first, self._peak, self._estimate = True, None, math.inf

        is_slow = case.small_inputs is not None and not machine.ON_GPU
        contender.before()
        self._step(*(case.small_inputs if is_slow and not contender.static else case.inputs))
        gc.collect()
        gc.freeze()  # a full collection of the rivals' libraries takes longer than most calls
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(0 if is_slow else 2):  # measuring the memory makes a short call slow
                self._set_up()
                self._estimate = machine.seconds_of(self._call)
                self._tear_down()

    def take_turn(self, timer: BenchmarkFixture, seconds: float) -> None:
        gc.collect()
        machine.wake_free_pages(max([self._contender.needs_bytes, *self._peaks]) + self._case.output_bytes)
        timer.extra_info = {"role": self._contender.role}
        calls = max(1, int(seconds / self._estimate))
        with torch.compiler.set_stance("fail_on_recompile"):
            timer.pedantic(self._call, setup=self._set_up, teardown=self._tear_down, rounds=calls)
        timer.extra_info["peak_bytes"] = max(self._peaks, default=None)
        self._times.data += timer.stats["data"]

    def figures(self) -> Figures:
        times, peak = self._times, max(self._peaks, default=None)
        return Figures(self._contender.role, times.median, times.iqr, times.min, times.rounds, peak)

    def _set_up(self) -> None:
        self._contender.before()
        is_watched = self._is_first or (self._case.fresh_memory and not machine.ON_GPU)
        self._peak = machine.watch_peak() if is_watched else None
        machine.synchronize()

    def _call(self) -> None:
        self._outputs.append(self._step(*self._case.inputs))
        machine.synchronize()

    def _tear_down(self) -> None:
        case, digests, output = self._case, self._digests, self._outputs.pop()
        if self._peak and self._contender.role != "floor":
            self._peaks.append(max(self._peak() - case.output_bytes, 0))
        if self._is_first and self._contender.role != "floor":
            digests.append(case.digest(output))
            if len(digests) > 1:
                case.check(digests.pop(), digests[0])
        self._is_first = False


def _failure(error: Exception) -> Figures:
    if isinstance(error, ModuleNotFoundError):
        return Figures("rival", note=f"{error.name} is not installed")
    if isinstance(error, torch.OutOfMemoryError):
        return Figures("rival", note="out of memory")
    traceback.print_exception(error)
    verdict = "disagrees" if isinstance(error, AssertionError) else "fails"
    return Figures("rival", note=f"{verdict}: {(str(error) or repr(error)).splitlines()[0][:80]}", failed=True)
