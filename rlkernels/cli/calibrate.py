"""Fit a classifier's temperature and conformal threshold on saved logits, and write calibration.json.

FILE holds examples that the model was not trained on. As JSON, each is a
record like {"logits": [1.2, -0.3], "label": "yes"}. An .npz has the arrays
logits, of shape [N, K], and labels, of shape [N]. A file may hold 16,777,216
logits, and a JSON file may be up to 256 MiB.

A label is a name, which in an .npz may be a byte string, or an index. With two
labels it may also be a boolean. False then means the first label and true the
second, unless the names say the opposite, as "yes no", "true false",
"positive negative" and "1 0" do.

The method is split conformal prediction. A random half of the examples gives
the temperature, between 0.01 and 1,000, with the least negative
log-likelihood. Each of the n other examples scores 1 - p of its true label,
and the threshold q_hat is the score of rank ceil((n + 1)(1 - alpha)) from the
smallest. With --holdout, all of FILE gives the temperature, and the holdout
gives q_hat. A request's prediction set then holds each label whose probability
p has 1 - p <= q_hat.
"""

import argparse
import dataclasses
import math
from pathlib import Path

import torch

from rlkernels._files.errors import InputError, counted
from rlkernels._files.json_files import write_object
from rlkernels._files.paths import user_path
from rlkernels.cli import terminal
from rlkernels.serving import checkpoint
from rlkernels.serving.calibration import TEMPERATURE_RANGE, ConformalCalibrator, checked_labels
from rlkernels.serving.saved_logits import Examples, read_examples


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"  # after --labels, FILE would pass for one more label
    parser.add_argument(
        "examples",
        type=Path,
        metavar="FILE",
        help="the saved logits and true labels, as JSON Lines, a JSON array or an .npz file",
    )
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help="the model's folder, whose config.json names the labels"
    )
    parser.add_argument("--labels", nargs="+", metavar="NAME", help="the labels' names, in the order of the logits")
    parser.add_argument(
        "--alpha",
        type=float,
        default=0.1,
        help="the share of prediction sets that may miss the true label (default: %(default)s)",
    )
    split = parser.add_mutually_exclusive_group()
    split.add_argument(
        "--holdout",
        type=Path,
        metavar="FILE",
        help="fit the threshold on these examples (default: a random half of the first FILE)",
    )
    split.add_argument("--seed", type=int, help="the seed for splitting the examples into halves (default: 0)")
    parser.add_argument(
        "--fallback-to-top",
        action="store_true",
        help="if the prediction set is empty, answer with the most likely label and not with 'unsure'",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write (default: calibration.json, in the --model folder or else the current one)",
    )


def run(arguments: argparse.Namespace) -> int:
    output = user_path(arguments.output or (arguments.model or Path()) / checkpoint.CALIBRATION_FILE)
    if output.is_dir():
        output /= checkpoint.CALIBRATION_FILE
    if output.resolve() in [path.resolve() for path in (arguments.examples, arguments.holdout) if path]:
        raise InputError(f"{output} holds the examples; choose another --output")
    try:
        labels = checked_labels(_labels(arguments))
        examples = read_examples(arguments.examples, labels)
        holdout = read_examples(arguments.holdout, labels) if arguments.holdout else None
        if holdout and all(map(torch.equal, holdout, examples)):
            raise InputError("--holdout must hold other examples than FILE; leave it out to split FILE in two")
        fitted = ConformalCalibrator.fit(
            [str(index) for index in range(len(labels))],  # or the index 1 could be taken for a label named "1"
            *examples,
            alpha=arguments.alpha,
            holdout=holdout,
            seed=arguments.seed or 0,
            fallback_to_top=arguments.fallback_to_top,
        )
    except (TypeError, ValueError) as error:
        raise InputError(error) from None
    calibrator = dataclasses.replace(fitted, labels=labels)
    write_object(output, calibrator.to_dict())
    _report(calibrator, examples, holdout)
    terminal.announce(output)
    return 0


def _labels(arguments: argparse.Namespace) -> list[str]:
    if arguments.model and not user_path(arguments.model).is_dir():
        raise InputError(f"--model {arguments.model} is not a folder")
    labels = arguments.labels or (arguments.model and checkpoint.configured_labels(user_path(arguments.model)))
    if not labels:
        raise InputError("name the labels with --labels, or give a --model whose config.json has id2label")
    return labels


def _report(calibrator: ConformalCalibrator, examples: Examples, holdout: Examples | None) -> None:
    logits, targets = holdout or examples
    n_first, n_second = (len(examples[0]), len(logits)) if holdout else (len(logits) // 2, (len(logits) + 1) // 2)
    sets = 1 - (logits / calibrator.temperature).softmax(1) <= calibrator.q_hat
    covered = sets.gather(1, targets[:, None]).double().mean()
    unsure = (sets.sum(1) > 1 if calibrator.fallback_to_top else sets.sum(1) != 1).double().mean()
    print(f"Temperature {calibrator.temperature:.4g}, from {counted(n_first, 'example')}")
    print(f"q_hat {calibrator.q_hat:.4g} for alpha {calibrator.alpha:g}, from {n_second:,} others")
    print(f"On {'the holdout' if holdout else 'all examples'}: {covered:.1%} covered, {unsure:.1%} unsure")
    at_lowest, at_highest = (math.isclose(calibrator.temperature, bound) for bound in TEMPERATURE_RANGE)
    if at_lowest:
        terminal.warn(["the temperature is at its lower bound, as when no example is wrong: add harder examples"])
    if at_highest:
        terminal.warn(["the temperature is at its upper bound, as when the labels are in the wrong order"])
