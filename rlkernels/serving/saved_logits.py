"""Reads the logits and true labels that `rlkernels calibrate` fits."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels._checks import finite_numbers
from rlkernels._files.errors import InputError, naming
from rlkernels._files.json_files import read_records
from rlkernels._files.npz_files import Array, is_npz, read_arrays, read_shapes
from rlkernels.serving.calibration import label_index
from rlkernels.serving.checkpoint import MAX_FILE_BYTES

MAX_LOGITS = 2**24
_ARRAYS = {"logits": Array("iufSU", "numbers"), "labels": Array("biufSU", "names, indices or booleans")}


class Examples(NamedTuple):
    logits: Tensor  # [N, labels], float64
    targets: Tensor  # [N], the indices of the true labels


def read_examples(path: Path, labels: Sequence[str]) -> Examples:
    """From JSON Lines or a JSON array of `{"logits", "label"}`, or an .npz of `logits` and `labels`."""
    logits, targets = _read_npz(path, labels) if is_npz(path) else _read_json(path, labels)
    if not len(targets):
        raise InputError(f"{path}: no examples")
    return Examples(torch.from_numpy(logits).reshape(-1, len(labels)), torch.from_numpy(targets))


def _read_json(path: Path, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    logits, targets = array("d"), array("q")
    for record in read_records(path, MAX_FILE_BYTES):
        with naming(f"{path}: {record.place}"):
            example = record.fields()
            row = finite_numbers("logits", example.get("logits"))
            if len(row) != len(labels):
                raise ValueError(f"logits has length {len(row)}, but there are {len(labels)} labels")
            logits.extend(row)
            targets.append(_target(example.get("label"), labels))
            if len(logits) > MAX_LOGITS:
                raise ValueError(f"the limit is {MAX_LOGITS:,} logits a file")
    return np.asarray(logits), np.asarray(targets)


def _read_npz(path: Path, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    shapes = read_shapes(path, _ARRAYS, MAX_LOGITS)
    if len(shapes["labels"]) != 1 or shapes["logits"] != (*shapes["labels"], len(labels)):
        raise InputError(
            f"{path}: with {len(labels)} labels, logits and labels must have the shapes [N, {len(labels)}] and [N]; "
            f"got {list(shapes['logits'])} and {list(shapes['labels'])}"
        )
    arrays = read_arrays(path, _ARRAYS, MAX_LOGITS)
    with naming(f"{path}: logits"):
        logits = arrays["logits"].astype(np.float64, order="C")
    if not (finite := np.isfinite(logits).all(1)).all():
        raise InputError(f"{path}: row {finite.argmin()}: logits must be finite numbers")
    distinct, first_rows, inverse = np.unique(arrays["labels"], return_index=True, return_inverse=True)
    indices = np.empty(len(distinct), np.int64)
    for position in first_rows.argsort():
        with naming(f"{path}: row {first_rows[position]}"):
            indices[position] = _target(distinct[position].item(), labels)
    return logits, indices[inverse]


def _target(label: object, labels: Sequence[str]) -> int:
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, str) and label not in labels:
        label = int(label) if label.isdecimal() else label.strip()
    return label_index(labels, label)
