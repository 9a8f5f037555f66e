"""Runs one case: checks every contender against ours, then times them in turns."""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import machine
from benchmarks.harness.results import OURS, Figures, Result, Role

_TURN_SECONDS = 0.02
_LEAST_CALLS, _MOST_TURNS = 3, 50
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
    parts: Callable[[], dict[str, float]] = dict  # seconds that the last call spent in named parts


def ours(step: Callable[..., Any], name: str = OURS, **options: Any) -> Contender:
    return Contender(name, lambda: step, "ours", **options)


def rival(name: str, step: Callable[..., Any], **options: Any) -> Contender:
    return Contender(name, lambda: step, "rival", **options)


def floor(name: str, step: Callable[..., Any], **options: Any) -> Contender:
    return Contender(name, lambda: step, "floor", **options)


NEEDS_GPU = "" if machine.ON_GPU else "needs a GPU"


@dataclass(frozen=True)
class Case:
    label: str
    inputs: tuple[Any, ...]
    contenders: Sequence[Contender]  # the first is ours, which the others must agree with
    check: Callable[[Any, Any], None] | None  # asserts that their digest agrees with ours; None if there is no rival
    digest: Callable[[Any], Any] = lambda output: output  # a small part of an output that is too large to keep
    small_inputs: tuple[Any, ...] | None = None  # to warm up on, where a call on a CPU takes seconds
    seconds: float = 1.0  # how long each contender is timed: in three calls or more, or in one that takes longer
    fresh_memory: bool = False  # every call starts with no free pages to reuse
    output_bytes: int = 0  # left out of the peak


def assert_near(theirs: Tensor, expected: Tensor, tolerance: float) -> None:
    """In norm: single elements of a half-precision gradient differ by far more."""
    assert theirs.shape == expected.shape, f"shape {list(theirs.shape)} for {list(expected.shape)}"
    error = ((theirs.double() - expected.double()).norm() / expected.double().norm()).item()
    assert error <= tolerance, f"relative error {error:.2g}, above {tolerance:g}"


def run(case: Case, *, quick: bool = False) -> Result:
    entries = [_Entry(contender, case) for contender in case.contenders]
    torch.compiler.reset()
    for entry in entries:
        entry.warm_up()
    with _without_collections(), torch.compiler.set_stance("fail_on_recompile"):
        expected = entries[0].first_call()
        for entry in entries[1:]:
            entry.check_against(expected)
        _take_turns([entry for entry in entries if entry.is_running], 0.01 if quick else case.seconds)
    return Result(case.label, machine.describe(), {entry.contender.name: entry.figures() for entry in entries}, quick)


def _fits(n_bytes: float) -> bool:
    return n_bytes <= _USABLE_SHARE_OF_MEMORY * machine.free_bytes()


def _take_turns(entries: list["_Entry"], seconds: float) -> None:
    """Whoever has had the least time goes next, so that all are spread over the same spell of the machine."""
    for _ in range(_MOST_TURNS * len(entries)):
        waiting = [entry for entry in entries if not _has_had_enough(entry.times, seconds)]
        if not waiting:
            break
        min(waiting, key=lambda entry: sum(entry.times)).take_turn()


def _has_had_enough(times: list[float], seconds: float) -> bool:
    return sum(times) >= seconds and (len(times) >= _LEAST_CALLS or min(times) >= seconds)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A full collection of the rivals' libraries takes longer than most calls. New garbage is still collected."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@dataclass
class _Entry:
    """A contender in one case. A rival's failure is noted, so that the others still run; one of ours is raised."""

    contender: Contender
    case: Case
    times: list[float] = field(default_factory=list)
    parts: list[dict[str, float]] = field(default_factory=list)
    peak_bytes: int | None = None
    working_bytes: float = 0  # the best guess so far of what a call takes
    note: str = ""
    failed: bool = False

    @property
    def is_running(self) -> bool:
        return not self.note

    def warm_up(self) -> None:
        contender, inputs = self.contender, self.case.small_inputs
        self.note = contender.skip
        if self.is_running and contender.role == "rival" and not _fits(contender.needs_bytes):
            self.note = f"would need {contender.needs_bytes / 1e9:.0f} GB"
        if not self.is_running:
            return
        with self._noting_failure():
            self.step = contender.load()
            if inputs is None or contender.static or machine.ON_GPU:
                inputs = self.case.inputs
            contender.before()
            _, peak = machine.seconds_and_peak_of(lambda: self.step(*inputs))
            self.working_bytes = max(peak or 0, contender.needs_bytes + self.case.output_bytes)

    def first_call(self) -> Any:
        """Measures the memory, and gives the output's digest."""
        outputs = []
        self._start_afresh()
        self.contender.before()
        seconds, peak = machine.seconds_and_peak_of(lambda: outputs.append(self.step(*self.case.inputs)))
        self.working_bytes = peak or 0
        if self.case.fresh_memory and not machine.ON_GPU:
            self._record(seconds)
        if self.contender.role == "floor":
            return None
        self.peak_bytes = peak and max(peak - self.case.output_bytes, 0)
        return self.case.digest(outputs.pop())

    def check_against(self, expected: Any) -> None:
        if self.is_running:
            with self._noting_failure():
                digest = self.first_call()
        if self.is_running and self.contender.role != "floor":
            with self._noting_failure("disagrees"):
                self.case.check(digest, expected)

    def take_turn(self) -> None:
        if self.case.fresh_memory and not machine.ON_GPU:
            self._start_afresh()
            self._record(self._timed_call())
            return
        self._timed_call()  # brings back the caches and the pages that the last contender took
        spent = 0.0
        while spent < _TURN_SECONDS:
            self._record(self._timed_call())
            spent += self.times[-1]

    def figures(self) -> Figures:
        if not self.is_running:
            return Figures(self.contender.role, note=self.note, failed=self.failed)
        parts = {name: median(parts[name] for parts in self.parts) for name in self.parts[0]}
        return Figures(self.contender.role, median(self.times), len(self.times), self.peak_bytes, parts)

    def _start_afresh(self) -> None:
        machine.release_free_memory()
        machine.wake_free_pages(self.working_bytes)

    def _timed_call(self) -> float:
        self.contender.before()
        return machine.seconds_of(lambda: self.step(*self.case.inputs))

    def _record(self, seconds: float) -> None:
        self.times.append(seconds)
        self.parts.append(self.contender.parts())

    @contextmanager
    def _noting_failure(self, verdict: str = "fails") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.contender.role != "rival":
                raise
            if isinstance(error, ModuleNotFoundError):
                self.note = f"{error.name} is not installed"
            elif isinstance(error, torch.OutOfMemoryError):
                self.note = "out of memory"
            else:
                traceback.print_exc()
                self.note, self.failed = f"{verdict}: {(str(error) or repr(error)).splitlines()[0][:80]}", True
