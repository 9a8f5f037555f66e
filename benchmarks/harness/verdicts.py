"""Judges the targets. The terminal gets them all, and the page those that were missed or not measured."""

from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.harness.markdown import link, table
from benchmarks.harness.results import Result, Results, Value
from benchmarks.harness.section import AIM_MISSED, MET, MISSED, Sections, Target

_UNMEASURED, _QUICK = "not measured", "a quick run"
_WORST_FIRST = MISSED, AIM_MISSED, MET, _QUICK, _UNMEASURED


class _Judged(NamedTuple):
    target: Target
    result: Result
    value: Value | None
    verdict: str


def _judge(shown: Sections, results: Results) -> list[_Judged]:
    judged = []
    for file, section in shown.items():
        for target in section.targets:
            result = results.files.get(file, {}).get(target.case, Result())
            value = target.measure.take(result)
            verdict = _UNMEASURED if not value else _QUICK if results.quick else target.verdict(value)
            judged.append(_Judged(target, result, value, verdict))
    return sorted(judged, key=lambda row: _WORST_FIRST.index(row.verdict))


def every_target(shown: Sections, results: Results) -> str:
    judged = _judge(shown, results)
    rows = [[t.case, t.measure.words, str(t), str(value or ""), verdict] for t, _, value, verdict in judged]
    return table(["Work", "Quantity", "Target", "Measured", "Verdict"], rows) if rows else ""


def tally(shown: Sections, results: Results) -> str:
    if results.quick:
        return "**This was a quick run at tiny sizes, so its figures mean nothing.**"
    counts = Counter(row.verdict for row in _judge(shown, results))
    return (
        f"Of our {counts.total()} {link('targets', 'Targets')}, we met {counts[MET] + counts[AIM_MISSED]}, "
        f"**missed {counts[MISSED]}** and did not measure {counts[_UNMEASURED]}."
    )


def shortfalls(shown: Sections, results: Results) -> str:
    """A table of missed targets, one of missed aims, and one for each reason why targets were not measured."""
    tables = defaultdict(lambda: defaultdict(list))  # by caption and then by bound, so that each stands once
    for target, result, value, verdict in _judge(shown, results):
        if verdict in (MISSED, AIM_MISSED):
            caption = (
                "**Missed targets:**" if verdict == MISSED else "**Missed aims**, where the target itself was met:"
            )
            tables[caption][target.demand(aim=verdict == AIM_MISSED)].append(f"{target.case}: **{value}**")
        elif verdict == _UNMEASURED:
            reason = result.note or ("a contender gave no figure" if result.figures else "the run left the case out")
            tables[f"**Not measured**, because {reason}:"][target.demand()].append(target.case)
    blocks = [
        f"{caption}\n\n" + table(["Bound", "Cases"], ([demand, "; ".join(cases)] for demand, cases in rows.items()))
        for caption, rows in tables.items()
    ]
    return "\n\n".join(blocks) or ("A quick run is not judged." if results.quick else "All were met.")
