"""The command line of `train.py`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

TINY = "tiny"
SMOKE = {
    "model": TINY,
    "steps": 8,
    "format_steps": 150,
    "format_lr": 3e-3,
    "lr": 1e-3,
    "generations": 4,
    "top_layers": 0,
    "modules": ["all"],
    "eval_claims": 12,
}


def parse_options(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Trains a language model to decide insurance claims, on the rewards of an HTTP environment.",
        epilog="A run writes summary.json (options, scores, times, memory and any error), curve.png, components.png, "
        "checkpoint/ (with any adapters merged), run/ (the recording) and trainer_state.json. If the server keeps "
        "failing, it saves its work so far and exits with 1.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--output-dir", type=Path, default=Path("claims-output"), help="a new or empty folder")
    add("--env-url", help="a running environment; without it, server.py is started")
    add(
        "--claim-fields",
        nargs="+",
        default=[],
        help="the fields of an observation that the model sees, as dotted paths; without it, those of claim, "
        "incident.description and documents.content that it has, or else all but ids, scores and labels",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"a name, a folder, or {TINY} for a random one")
    add("--loss", choices=("dppo", "grpo"), default="dppo", help="the objective; --stock makes grpo the default")
    add("--stock", action="store_true", help="use TRL's own trainer, which has no DPPO and records no run/")
    add("--lora-rank", type=_at_least(0), default=0, help="train LoRA adapters (needs peft); 0 trains the weights")
    add("--top-layers", type=_at_least(0), default=10, help="train only the last layers; 0 trains every layer")
    add("--modules", nargs="+", default=["q_proj", "k_proj"], help="the linear layers that rewards train, or all")
    add("--steps", type=_at_least(1), default=80, help="optimiser steps")
    add("--lr", type=_positive, default=3e-4, help="the learning rate at its peak")
    add("--claims-per-batch", type=_at_least(1), default=3, help="groups in a batch; the tasks take turns")
    add("--generations", type=_at_least(2), default=8, help="rollouts in a group")
    add("--passes", type=_at_least(1), default=2, help="steps on each batch; the mask can act from the second")
    add("--temperature", type=_positive, default=0.7, help="of the rollouts; evaluation is greedy")
    add("--beta", type=_not_negative, default=0.1, help="of the KL penalty, which keeps every decision being tried")
    add("--max-tokens", type=_at_least(1), default=32, help="of an answer")
    add("--format-steps", type=_at_least(0), default=48, help="teach the format first; 0 explains it in the prompt")
    add("--format-lr", type=_positive, default=3e-4, help="learning rate of those steps")
    add("--eval-claims", type=_at_least(2), default=60, help="held-out claims")
    add("--on-collapse", choices=("stop", "warn"), default="stop", help="when rewards stop varying within groups")
    add("--report-to", nargs="+", default="none", help="TRL's report_to, such as tensorboard")
    add("--seed", type=_at_least(0), default=0, help="of the sampling and of new weights")
    add("--smoke", action="store_true", help="change the defaults to a tiny model and a few steps")

    modes = parser.parse_args(argv)
    if modes.smoke:
        parser.set_defaults(**SMOKE)
    if modes.stock:
        parser.set_defaults(loss="grpo")
    options = parser.parse_args(argv)
    if options.stock and options.loss == "dppo":
        parser.error("TRL's own trainer has no DPPO: use --stock with --loss grpo")
    if options.env_url is not None and urlsplit(options.env_url).scheme not in ("http", "https"):
        parser.error(f"--env-url must start with http:// or https://; got {options.env_url!r}")
    if options.output_dir.exists() and (options.output_dir.is_file() or any(options.output_dir.iterdir())):
        parser.error(f"{options.output_dir} is in use: choose a new or empty --output-dir")
    return options


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _not_negative(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be 0 or more")
    return float(text)


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be positive")
    return float(text)
