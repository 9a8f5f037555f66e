"""The report's page: the machine, and what each stage has found so far."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import subprocess
import time
from collections import Counter

import torch

from rlkernels._files.paths import replacing
from tests.gpu.stages import ROOT, STAGES, progress_of

PACKAGES = ("triton", "numpy", "transformers", "trl", "verl", "liger-kernel")


def _first_line(*command):
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _digest_of_sources():
    """A copy of the checkout may have no history, and a commit says nothing of later edits."""
    paths = sorted(path for folder in ("rlkernels", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def describe_machine(options):
    """A report is resumed only while all of this stays the same."""
    facts = {"GPU": "none: this is a rehearsal in Triton's interpreter"}
    if not options.rehearse and torch.cuda.is_available():
        cards = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        facts["GPU"] = ", ".join(f"{count} × {name}" for name, count in cards.items())
        facts["Driver"] = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        facts["Runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return facts | {
        "Commit": _first_line("git", "describe", "--always", "--dirty"),
        "Sources": _digest_of_sources(),
        "Sizes": "quick" if options.quick else "full",
        "C++ module": "built" if importlib.util.find_spec("rlkernels._C") else "not built",
        "Python": platform.python_version(),
        "torch": torch.__version__,
        **{package: _version(package) for package in PACKAGES},
    }


def verdict_of(progress):
    """Skipping everything proves nothing, and so fails."""
    kinds = {event["event"] for event in progress.outcomes().values()}
    if "failed" in kinds:
        return "failed"
    if not progress.events("finished"):
        return "did not finish"
    return "passed" if "passed" in kinds else "failed"


def summary_of(progress):
    counts = Counter(event["event"] for event in progress.outcomes().values())
    summary = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "nothing ran"
    return summary if progress.events("finished") else f"{summary} so far"


def _details(progress, log_path):
    """A line for each failure and each reason to skip. A stage that has no tests shows the end of its log."""
    outcomes = progress.outcomes().values()
    skips = Counter(event["cause"] for event in outcomes if event["event"] == "skipped")
    lines = [f"- Failed: `{event['test']}`: {event['cause']}" for event in outcomes if event["event"] == "failed"]
    lines += [f"- Skipped {count}: {reason}" for reason, count in skips.items()]
    if not progress.events("started"):
        lines += ["```", *log_path.read_text(encoding="utf-8", errors="replace").splitlines()[-60:], "```"]
    return lines


def write_page(folder, facts, selected):
    facts = facts | {"Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())}
    lines = ["# GPU report", "", "| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())]
    lines += ["", "| Stage | Outcome | Seconds | Summary |", "|---|---|---|---|"]
    sections = []
    for stage in STAGES:
        progress, log_path = progress_of(stage, folder), folder / f"{stage}.log"
        if not log_path.exists():
            lines.append(f"| {stage} | {'not started' if stage in selected else 'not selected'} | | |")
            continue
        verdict = verdict_of(progress).replace("failed", "**failed**")
        seconds = sum(event["seconds"] for event in progress.events("step"))
        lines.append(f"| [{stage}]({log_path.name}) | {verdict} | {seconds:.0f} | {summary_of(progress)} |")
        if details := _details(progress, log_path):
            sections += ["", f"## {stage.capitalize()}", "", *details]
    with replacing(folder / "report.md", sync=False) as stream:
        stream.write("\n".join([*lines, *sections, ""]).encode())
