"""Progress lines, held-out scores and the two charts."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from answers import CONFIDENCES, DECISIONS, Answer, parse
from client import TASKS, Claim, Environment
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from transformers import TrainerCallback

ACCURACY = "decision_accuracy"
BLUE, ORANGE, GREEN, GREY = "#1f6fb2", "#d9730d", "#1b7f5c", "#9aa0a6"
_PROGRESS = {
    "loss": "loss",
    "kl": "kl",
    "masked": "drift/dppo_masked_token_fraction",
    "reward": "reward",
    "parsed": "env/parsed",
    "accuracy": f"env/{ACCURACY}",
}


class Progress(TrainerCallback):
    """A short line a step. The full log goes to `--report-to` and to trainer_state.json."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            values = "  ".join(f"{name} {logs[key]:6.3f}" for name, key in _PROGRESS.items() if key in logs)
            print(f"step {state.global_step:3}/{state.max_steps}  {values}", flush=True)


def evaluate(env: Environment, claims: list[Claim], texts: list[str]) -> dict[str, Any]:
    """The environment's scores alone. An answer that does not parse cannot be sent, and counts as 0 in each."""
    answers = [parse(text) for text in texts]
    scores = [answer and env.score(claim, answer) for claim, answer in zip(claims, answers, strict=True)]
    graded = [score for score in scores if score]
    rewards = [score.reward if score else 0.0 for score in scores]
    names = dict.fromkeys(name for score in graded for name in score.components)
    right = defaultdict(list)
    for claim, score in zip(claims, scores, strict=True):
        right[claim.task_id].append(score.components.get(ACCURACY, 0) if score else 0)
    return {
        "reward": fmean(rewards),
        "reward_standard_error": stdev(rewards) / math.sqrt(len(rewards)),
        "parsed_fraction": len(graded) / len(claims),
        "reward_when_parsed": fmean(score.reward for score in graded) if graded else None,
        "components": {name: sum(score.components.get(name, 0) for score in graded) / len(claims) for name in names},
        "accuracy_by_task": {task: fmean(values) for task, values in right.items()} if ACCURACY in names else None,
        "answers": Counter(
            f"{claim.task_id}: {' '.join(answer[:2]) if answer else 'not parsed'}"
            for claim, answer in zip(claims, answers, strict=True)
        ),
    }


def best_constant_answer(env: Environment, claims: list[Claim]) -> dict[str, Any]:
    """The most that the format alone can earn: one well-formed answer to every claim."""
    candidates = [Answer(decision, confidence, "none") for decision in DECISIONS for confidence in CONFIDENCES]
    rewards = {answer: fmean(env.score(claim, answer).reward for claim in claims) for answer in candidates}
    best = max(rewards, key=rewards.__getitem__)
    return {"decision": best.decision, "confidence": best.confidence, "reward": rewards[best]}


def plot_curve(history: list[dict[str, Any]], path: Path) -> None:
    """Each logged value as a dot, under its moving average."""
    panels = {
        "Training reward": ["reward"],
        "Right decisions": [f"env/{ACCURACY}/{task}" for task in TASKS],
        "Loss": ["loss"],
        "Tokens that DPPO masks": ["drift/dppo_masked_token_fraction"],
    }
    logged = {key for line in history for key in line}
    panels = {title: keys for title, keys in panels.items() if logged.intersection(keys)}
    if not panels:
        return
    figure = Figure(figsize=(3.1 * len(panels), 2.9), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, color in zip(keys, (BLUE, ORANGE, GREEN), strict=False):
            if key in logged:
                steps, values = zip(*((line["step"], line[key]) for line in history if key in line), strict=True)
                reach = max(1, len(values) // 16)
                smooth = [fmean(values[max(0, index - reach) : index + reach + 1]) for index in range(len(values))]
                axes.plot(steps, values, ".", color=color, alpha=0.3, markersize=4)
                axes.plot(steps, smooth, color=color, linewidth=2, label=key.rpartition("/")[2])
        if len(keys) > 1:
            axes.legend(frameon=False, fontsize=7, handlelength=1, borderaxespad=0, loc="lower right")
        if keys[0] not in ("reward", "loss"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("optimiser step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        _tidy(axes)
    figure.savefig(path, dpi=100)


def plot_components(stages: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    rows = {
        stage: {"reward": scores["reward"], "parsed": scores["parsed_fraction"], **scores["components"]}
        for stage, scores in stages.items()
    }
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    figure = Figure(figsize=(max(len(names), 6) * 1.1, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(rows)
    for index, ((stage, row), color) in enumerate(zip(rows.items(), (GREY, ORANGE, BLUE)[-len(rows) :], strict=True)):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(names))]
        bars = axes.bar(places, [row.get(name, 0) for name in names], width, label=stage, color=color)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(names)), [name.replace("_", "\n") for name in names], parse_math=False)
    axes.set_title(title, loc="left", fontsize=11)
    axes.legend(ncols=len(rows), frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    axes.margins(y=0.1)
    _tidy(axes)
    figure.savefig(path, dpi=100)


def _tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
