"""`analyze_trajectories`."""

import csv
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlkernels._checks import brief
from rlkernels._files.errors import InputError, counted, ranges
from rlkernels.diagnostics.collapse import Finding, Onset, judge
from rlkernels.diagnostics.symptoms import MALFORMED, marker_key
from rlkernels.diagnostics.tally import Summary, Tally, pooled
from rlkernels.recording import layout
from rlkernels.recording.episodes import find_episodes, read_episode

CSV_COLUMNS = (
    "step",
    "total_files",
    "avg_reward",
    "min_reward",
    "max_reward",
    "avg_tokens",
    "avg_steps",
    *(f"{symptom}_pct" for symptom in (*MALFORMED, "very_short")),
)


@dataclass(frozen=True)
class TrajectoryReport:
    """The result of `analyze_trajectories`.

    Attributes:
        steps: a summary of each step.
        early, late: those of the steps before the middle one, and of the rest. Both are None for a single step.
        findings: the signs of a collapse.
        onset: the first step after a significant change for the worse, with the signal that changed, or None.
        warnings: everything that was left out.
        changes: what is as large as a finding, but shows no harm in the reward.
    """

    steps: list[Summary]
    early: Summary | None
    late: Summary | None
    findings: list[Finding]
    onset: Onset | None
    warnings: list[str]
    changes: list[Finding] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "changes" not in state:  # the first release, whose findings were all rises from `early`
            before = self.early.percentages() if self.early else {}
            findings = [replace(finding, before=before[finding.symptom]) for finding in self.findings]
            vars(self).update(changes=[], findings=findings)

    @property
    def collapsed(self) -> bool:
        return bool(self.findings)

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes one row for each step.

        The columns are `step`, `total_files` (the readable episodes), `avg_reward`, `min_reward`, `max_reward`,
        `avg_tokens` and `avg_steps`. Then comes a percentage, such as `tool_call_pct`, for each symptom but
        `repetitive`, and one for each marker. An average covers the episodes that have the value, and is empty if none
        has.
        """
        with open(path, "w", newline="", encoding="utf-8") as stream:
            writer = csv.writer(stream, lineterminator="\n")
            markers = self.steps[0].markers if self.steps else {}
            writer.writerow([*CSV_COLUMNS, *(f"{marker_key(text)}_pct" for text in markers)])
            for step in self.steps:
                writer.writerow([*(getattr(step, column) for column in CSV_COLUMNS), *step.markers.values()])


def analyze_trajectories(
    directory: str | os.PathLike[str],
    *,
    markers: Iterable[str] = (),
    progress: Callable[[int, int], object] | None = None,
) -> TrajectoryReport:
    """Looks for a collapse in a run's episodes, by the rules that `rlkernels trajectories --help` explains.

    It reads one file at a time. A folder that it cannot use raises InputError.

    Args:
        directory: the folder with `step_N/train/*.json`.
        markers: texts that a healthy final message of this model does not have. Each is one more symptom.
        progress: a function that is called with the files done and their total.
    """
    markers = _checked_markers(markers)
    root = layout.open_folder(directory)
    warnings: list[str] = []
    files = find_episodes(root, warnings)
    n_done, n_files = 0, sum(map(len, files.values()))
    tallies = []
    for step, paths in files.items():
        tally = Tally(step, markers)
        for path in paths:
            try:
                tally.add(read_episode(Path(path)))
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or str(error).removeprefix(f"{path}: ")
                warnings.append(f"{path}: {cause}; left out")
            n_done += 1
            if progress:
                progress(n_done, n_files)
        if tally.size:
            tallies.append(tally)
    if not tallies:
        cause = f" ({warnings[0]})" if warnings else layout.hint_at_subfolder(root)
        raise InputError(f"{root}: no readable episode in step_N/train/*.json{cause}")
    if unrewarded := {tally.step: count for tally in tallies if (count := tally.size - len(tally.rewards))}:
        warnings.append(
            f"step {ranges(unrewarded)}: no finite total_reward in {counted(sum(unrewarded.values()), 'episode')}; "
            "left out of the reward columns"
        )

    summaries = [tally.summary() for tally in tallies]
    if len(tallies) == 1:
        return TrajectoryReport(summaries, None, None, [], None, warnings)
    middle = len(tallies) // 2
    early, late = pooled(tallies[:middle]).summary(), pooled(tallies[middle:]).summary()
    findings, changes, onset = judge(tallies, list(map(marker_key, markers)))
    return TrajectoryReport(summaries, early, late, findings, onset, warnings, changes)


def _checked_markers(markers: Iterable[str]) -> list[str]:
    texts = None if isinstance(markers, str) or not isinstance(markers, Iterable) else list(markers)
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"markers must be a list of strings; got {brief(markers)}")
    if "" in texts:
        raise InputError("a marker must not be empty, since every message would have it")
    return list(dict.fromkeys(texts))
