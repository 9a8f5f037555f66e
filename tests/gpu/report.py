"""Audits, tests and times the kernels on a GPU, in steps of under 8 minutes. It needs no network and no C++ module.

The stages come in the order that tells the most in the first minutes, and a failed stage does not stop the others.
rlkernels need not be installed. The folder gets a log for each stage and report.md, which names the card, the versions,
each failure, and what was skipped and why.

A step is stopped after 450 seconds, and each test's outcome is saved as it ends. The next step goes on with the tests
that are left, and so does a new run with the same --report-dir. A test that crashes or runs out of time in two steps
counts as failed. A report is not resumed once the card, a version, the sizes or the Python sources have changed.

The exit status is 0 if every stage passed, 1 if something failed, 2 if the report refuses to start, as it does without
a GPU, and 3 if nothing has failed but steps remain.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from rlkernels import backends
from tests.gpu.page import describe_machine, summary_of, verdict_of, write_page
from tests.gpu.stages import STAGES, progress_of, run_step

_FACTS = "machine.json"
_EXIT_UNFINISHED = 3


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu.report", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="by default all")
    parser.add_argument(
        "--steps", type=int, metavar="N", help="stop after this many steps, where a command's time is limited"
    )
    parser.add_argument(
        "--report-dir", type=Path, metavar="DIR", help="a report there is resumed; by default a new one in gpu-report/"
    )
    parser.add_argument("--quick", action="store_true", help="small benchmarks, no recorded batches and no slow test")
    parser.add_argument("--rehearse", action="store_true", help="use Triton's interpreter and no GPU; implies --quick")
    options = parser.parse_args(argv)
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    options.quick |= options.rehearse
    options.report_dir = (options.report_dir or Path("gpu-report", time.strftime("%Y%m%d-%H%M%S"))).absolute()
    options.facts = describe_machine(options)
    if reason := reason_to_refuse(options):
        parser.exit(2, f"error: {reason}\n")
    return options


def reason_to_refuse(options):
    try:
        backends.load("triton")
    except ImportError as error:
        return str(error)
    if not options.rehearse and not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU; --rehearse tries the stages without one"
    if os.environ.get("RLKERNELS_BACKEND"):
        return "RLKERNELS_BACKEND would replace the kernels that the report is about; unset it"
    if not options.rehearse and os.environ.get("TRITON_INTERPRET", "0") != "0":
        return "TRITON_INTERPRET would keep the kernels off the GPU; unset it, or pass --rehearse"
    if (options.report_dir / "report.md").exists():
        path = options.report_dir / _FACTS
        earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        if changed := [name for name in options.facts if earlier.get(name) != options.facts[name]]:
            return (
                f"{options.report_dir} already holds a report, which differs in {', '.join(changed)}; "
                "name another --report-dir"
            )
    return None


def main(argv=None):
    options = parse_arguments(argv)
    folder, n_steps = options.report_dir, 0
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _FACTS).write_text(json.dumps(options.facts), encoding="utf-8")
    stages = {stage: progress_of(stage, folder) for stage in STAGES if stage in options.stages}
    print(f"If this run is cut short, resume it with the same options and --report-dir {folder}", flush=True)

    def save():
        write_page(folder, options.facts, stages)

    save()
    for stage, progress in stages.items():
        while not progress.events("finished") and n_steps != options.steps:
            run_step(stage, options, on_output=save)
            n_steps += 1
            save()

    for stage, progress in stages.items():
        print(f"{stage}: {verdict_of(progress).replace('failed', 'FAILED')} ({summary_of(progress)})")
    print(f"The report is {folder / 'report.md'}")
    verdicts = set(map(verdict_of, stages.values()))
    return 1 if "failed" in verdicts else 0 if verdicts == {"passed"} else _EXIT_UNFINISHED


if __name__ == "__main__":
    # As an exception, so that the step's processes end too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
