"""The JSON files that lie beside a model's weights."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlkernels._checks import brief
from rlkernels._files import json_files
from rlkernels._files.errors import InputError

CALIBRATION_FILE = "calibration.json"
CANARY_FILE = "canary.json"
CONFIG_FILE = "config.json"
MANIFEST_FILE = "manifest.json"
MAX_FILE_BYTES = 256 * 2**20


@contextmanager
def loading(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Blames the named files for any failure: given a bad file, Transformers raises errors of every type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        present = ", ".join(name for name in names if (folder / name).exists())
        raise InputError(f"{folder}: {present} could not be loaded: {summary(error)}") from error


def summary(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {str(error)[:1000]}", 300)


def read_object(path: Path) -> dict[str, Any]:
    return json_files.read_object(path, MAX_FILE_BYTES)


def configured_labels(folder: Path) -> list[str] | None:
    """The labels that config.json names, in the order of the logits."""
    path = folder / CONFIG_FILE
    names = read_object(path).get("id2label") if path.exists() else None
    if not names:
        return None
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))) or None in names.values():
        raise InputError(f"{path}: id2label must map 0, 1, ... to labels; got {brief(names)}")
    return [str(names[str(index)]) for index in range(len(names))]
