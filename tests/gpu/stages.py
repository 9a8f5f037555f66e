"""The stages of the report, the most telling first, and how one step of a stage runs."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.gpu.progress import Progress

ROOT = Path(__file__).parents[2]
STAGES = ("audit", "kernels", "benchmarks", "tests")
STEP_SECONDS = 450
_EACH_KERNEL = "tests/gpu/test_each_kernel.py"
_FIRST_BENCHMARKS = ("test_gpu_step.py", "test_gpu_tree.py", "test_gpu_head.py", "test_policy_loss.py")
# pytest's, for a run that reached its end: nothing failed, something did, or an earlier step had left nothing to run.
_ORDERLY_EXITS = (0, 1, 5)


def progress_of(stage, folder):
    return Progress(folder / f"{stage}.jsonl")


def pytest_command(stage, folder):
    plugins = ["-p", "tests.gpu.optional", "-p", "tests.gpu.progress"]
    files = [f"--progress={progress_of(stage, folder).path}", f"--settled={folder / 'settled.json'}"]
    return ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors", *plugins, *files]


def command_of(stage, options):
    """Arguments of the Python interpreter."""
    if stage == "audit":
        return ["-m", "rlkernels", "audit", *([] if options.quick else sorted(ROOT.glob("tests/data/run/*.npz")))]
    pytest = pytest_command(stage, options.report_dir)
    if stage == "kernels":
        return [*pytest, _EACH_KERNEL]
    if stage == "benchmarks":
        names = dict.fromkeys([*_FIRST_BENCHMARKS, *sorted(path.name for path in ROOT.glob("benchmarks/test_*.py"))])
        pytest += [f"--report-dir={options.report_dir / stage}", "--quick" if options.quick else "--large"]
        return [*pytest, *(f"benchmarks/{name}" for name in names)]
    # The other folders test hosts and servers, on the CPU.
    pytest += [f"tests/{folder}" for folder in ("gpu", "objectives", "backends", "ops", "recording", "audit")]
    if not options.rehearse and importlib.util.find_spec("xdist"):
        # Most of the time goes to compiling kernels, which one process does on one core.
        pytest += ["--numprocesses", "auto", "--maxprocesses", "8", "--dist", "loadfile"]
    return [*pytest, f"--ignore={_EACH_KERNEL}", "-m", "gpu and not slow" if options.quick else "gpu"]


def run_step(stage, options, on_output):
    """Goes on with a stage for at most STEP_SECONDS. It is finished when it reaches its end, or gets no further."""
    progress = progress_of(stage, options.report_dir)
    progress.give_up_on_unfinished_tests()
    (options.report_dir / "settled.json").write_text(json.dumps(list(progress.outcomes())), encoding="utf-8")
    n_started, start = len(progress.events("started")), time.monotonic()
    status = _run(command_of(stage, options), options, options.report_dir / f"{stage}.log", on_output)
    seconds = time.monotonic() - start
    progress.add("step", seconds=seconds)

    cause = "ran out of time" if seconds >= STEP_SECONDS else f"exit status {status}"
    if status not in _ORDERLY_EXITS and len(progress.events("started")) > n_started:
        print(f"\nThe stage {stage} is not finished: {cause}", flush=True)
        return
    if status not in _ORDERLY_EXITS or not progress.outcomes():
        # The audit, or a pytest that could not start.
        progress.add("passed" if status == 0 else "failed", test=stage, cause=cause)
    progress.add("finished")


def _run(arguments, options, log_path, on_output):
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    if options.rehearse:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        log_path.open("ab", buffering=0) as log,
        subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **streams) as child,
    ):
        process = psutil.Process(child.pid)
        deadline = threading.Timer(STEP_SECONDS, _kill_with_its_workers, [process])
        deadline.start()
        try:
            for output in iter(child.stdout.read1, b""):
                log.write(output)
                on_output()
                print(output.decode(errors="replace"), end="", flush=True)
            return child.wait()
        finally:
            deadline.cancel()
            _kill_with_its_workers(process)


def _kill_with_its_workers(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
