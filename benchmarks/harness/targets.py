"""What the library sets out to reach, and whether the results do."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.harness.results import OURS, Result, Results
from benchmarks.harness.tables import markdown, significant

IN_PLACE = "rlkernels in place"
COPY, THREE_PRODUCTS, FOUR_PRODUCTS = "floor: a copy", "floor: three products", "floor: with the recomputed fourth"
_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "under": operator.lt}

Measure = Callable[[Result], float | None]


class Target(NamedTuple):
    key: str
    work: str
    quantity: str
    measure: Measure
    comparison: str
    bound: float
    aim: float | None = None  # a harder bound beyond the required one
    unit: str = "×"

    def value(self, results: Results) -> float | None:
        return self.measure(results[self.key]) if self.key in results else None

    def verdict(self, results: Results) -> str:
        value, holds = self.value(results), _COMPARISONS[self.comparison]
        if value is None:
            return "not measured"
        if results[self.key].quick:
            return "not judged: a quick run"
        if not holds(value, self.bound):
            return "**missed**"
        return "met" if self.aim is None or holds(value, self.aim) else "met; **aim missed**"


def _speedup(rivals: str = "", of: str = OURS) -> Measure:
    """Over the fastest rival whose name starts with `rivals`."""
    return lambda result: result.ratio(result.fastest_rival(rivals), to=of)


def _floors(floor: str, of: str = OURS) -> Measure:
    return lambda result: result.ratio(of, to=floor)


def _megabytes(result: Result) -> float | None:
    peak = result.figures[OURS].peak_bytes
    return None if peak is None else peak / 1e6


def _share_of_memory(rival: str) -> Measure:
    def measure(result: Result) -> float | None:
        own, theirs = result.figures[OURS].peak_bytes, result.figures[rival].peak_bytes
        return 100 * own / theirs if own is not None and theirs else None

    return measure


def _loss_targets() -> Iterator[Target]:
    for name in ("DPPO", "PPO"):
        small = f"loss/{name} small", f"{name} loss, 8×512"
        yield Target(*small, "speed over eager", _speedup("eager"), "at least", 2, aim=3)
        yield Target(*small, "speed over verl", _speedup("verl"), "at least", 2, aim=3)
        yield Target(*small, "speed over compiled", _speedup("compiled"), "at least", 1)
        for size, shape in (("medium", "64×4,096"), ("large", "512×8,192")):
            case = f"loss/{name} {size}", f"{name} loss, {shape}"
            yield Target(*case, "speed over verl", _speedup("verl"), "at least", 5)
            yield Target(*case, "speed over compiled", _speedup("compiled"), "at least", 3, aim=5)


_DRIFT = "drift/large", "Drift statistics, 512×8,192"
_LOGPROBS = "logprobs/bfloat16 usual", "Log-probs and entropy, bfloat16"
_RAGGED = "head/bfloat16 ragged usual", "Head and loss, bfloat16, ragged"
_DENSE = "head/bfloat16 dense usual", "Head and loss, bfloat16, dense"
_TENFOLD = "head/bfloat16 ragged tenfold", "Head and loss, ten times the tokens"
_BFLOAT16_STEP, _FLOAT32_STEP = (("trl/" + dtype, "TRL step, " + dtype) for dtype in ("bfloat16", "float32"))
_SERVING = "serving/score", "Serving"
_AVX2_WORK = {
    "DPPO": "DPPO loss",
    "PPO": "PPO loss",
    "mask": "mask",
    "drift": "drift statistics",
    "logprobs": "log-probs and entropy",
    "head": "head and loss",
    "topk": "top-K divergence",
}

TARGETS = (
    *_loss_targets(),
    Target(*_DRIFT, "speed over eager", _speedup("eager"), "at least", 10),
    Target(*_DRIFT, "speed over NumPy", _speedup("NumPy"), "at least", 5),
    Target(*_LOGPROBS, "speed over the best compiled form", _speedup("compiled"), "at least", 3),
    Target(*_LOGPROBS, "the same, in place", _speedup("compiled", IN_PLACE), "at least", 8),
    Target(*_LOGPROBS, "time in place over a copy", _floors(COPY, IN_PLACE), "at most", 2),
    *(
        target
        for case, speedup in ((_RAGGED, 2), (_DENSE, 1))
        for target in (
            Target(*case, "speed over the fastest rival", _speedup(), "at least", speedup),
            Target(*case, "time over the three products", _floors(THREE_PRODUCTS), "at most", 1.15),
            Target(*case, "the same, with the recomputed fourth", _floors(FOUR_PRODUCTS), "at most", 1.15),
            Target(*case, "scratch", _megabytes, "under", 256, unit=" MB"),
        )
    ),
    Target(*_TENFOLD, "scratch", _megabytes, "under", 256, unit=" MB"),
    Target(*_BFLOAT16_STEP, "speed over TRL", _speedup(), "at least", 2),
    Target(*_BFLOAT16_STEP, "share of TRL's memory", _share_of_memory("TRL"), "under", 100, unit="%"),
    Target(*_FLOAT32_STEP, "speed over TRL", _speedup(), "at least", 1.15),
    Target(*_FLOAT32_STEP, "share of TRL's memory", _share_of_memory("TRL"), "under", 100, unit="%"),
    Target(*_SERVING, "speed over full logits", _speedup(), "above", 1),
    Target(*_SERVING, "share of their memory", _share_of_memory("full logits"), "under", 25, unit="%"),
    *(
        Target(f"avx2/{name}", f"AVX2, {work}", "speed over the fastest rival", _speedup(), "above", 1)
        for name, work in _AVX2_WORK.items()
    ),
)


def _cells(target: Target, results: Results) -> list[str]:
    value, aim = target.value(results), f", aim {target.aim:g}{target.unit}" if target.aim else ""
    required = f"{target.comparison} {target.bound:g}{target.unit}{aim}"
    measured = "" if value is None else significant(value) + target.unit
    return [target.work, target.quantity, required, measured, target.verdict(results)]


def table(results: Results) -> str:
    return markdown(["Work", "Quantity", "Target", "Measured", "Verdict"], (_cells(row, results) for row in TARGETS))


def plain_text(results: Results) -> list[str]:
    """Of the targets that these results bear on."""
    rows = (_cells(target, results) for target in TARGETS if target.key in results)
    return ["{}: {} ({}): {} {}".format(*row).replace("**", "") for row in rows]
