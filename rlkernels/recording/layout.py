"""The names and the version of a recorded run's files. The package's docstring describes the format."""

import math
import os
import re
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from rlkernels._checks import as_number, brief
from rlkernels._files.errors import InputError, naming
from rlkernels._files.json_files import check_version, read_object
from rlkernels._files.paths import user_path
from rlkernels.objectives import DPPO, PPO

FORMAT_VERSION = 1
FORMAT_FILE = "format.json"
EVENTS_FILE = "events.jsonl"
LOGGED_COUNTS = (
    "n_loss_tokens",
    "n_pos_adv",
    "n_neg_adv",
    "dppo_masked",
    "ppo_clipped",
    "removed_nonzero_grad_pos",
    "removed_nonzero_grad_neg",
    "ratio_cap_hits",
    "ratio_cap_hits_nonzero_adv",
)

CALL_FILE = re.compile(r"call-u([0-9]+)\.npz")
RANK_FOLDER = re.compile(r"rank_([0-9]+)")
STEP_FOLDER = re.compile(r"step_([0-9]+)")
EPISODE_FILE = re.compile(r"rank([0-9]+)_[0-9]+\.json")

_Settings = TypeVar("_Settings", DPPO, PPO)


def call_file(folder: Path, update: int) -> Path:
    return folder / f"call-u{update:02d}.npz"


def rank_folder(directory: Path, rank: int) -> Path:
    return directory / f"rank_{rank}" if rank else directory


def rank_folders(directory: Path) -> list[tuple[int, Path]]:
    return [(0, directory), *((rank, path) for rank, path in numbered(directory, RANK_FOLDER) if path.is_dir())]


def episode_file(directory: Path, step: int, rank: int, index: int) -> Path:
    return directory / f"step_{step}" / "train" / f"rank{rank}_{index}.json"


def numbered(folder: Path, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
    """The entries of `folder` that `pattern` names, in the order of the number in their names."""
    if not folder.is_dir():
        return []
    return sorted((int(match[1]), path) for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))


def stage_of(event: dict[str, Any]) -> str:
    stage = str(event.get("stage") or "").strip().lower()
    return "update" if not stage and event.get("update") is not None else stage


def open_folder(directory: str | os.PathLike[str]) -> Path:
    """The path of an existing folder in a version that this release reads."""
    path = user_path(directory)
    if not path.is_dir():
        raise InputError(f"{path}: {'not a folder' if path.exists() else 'no such folder'}")
    check_format(path)
    return path


def hint_at_subfolder(directory: Path) -> str:
    """The end of an error, for a user who gave a trainer's output folder in place of the recording inside it."""
    found = sorted(directory.glob(f"*/{FORMAT_FILE}"))
    return f"; did you mean {found[0].parent}?" if found else ""


def check_format(directory: Path) -> None:
    """A folder that states no version is version 1."""
    if (path := directory / FORMAT_FILE).exists():
        stated = read_object(path, 2**20)
        with naming(path):
            check_version(stated, "format_version", FORMAT_VERSION, default=1)


def encode_settings(settings: DPPO | PPO) -> dict[str, str | float | None]:
    """JSON has no infinity, so that one is a string. A default δ is written out, for readers that don't know it."""
    if isinstance(settings, DPPO):
        settings = replace(settings, delta=settings._delta())
    return {
        name: value if value is None or isinstance(value, str) else "inf" if math.isinf(value) else float(value)
        for name, value in asdict(settings).items()
    }


def decode_settings(kind: type[_Settings], stored: object) -> _Settings | None:
    if stored is None:
        return None
    if not isinstance(stored, dict):
        raise ValueError(f"{kind.__name__.lower()} must be an object; got {brief(stored)}")
    known: dict[str, Any] = {}
    with naming(kind.__name__.lower()):
        for name in stored.keys() & {field.name for field in fields(kind)}:
            value = stored[name]
            if type(value) in (str, int) and name != "metric":
                as_number(name, value)  # for its message; infinity is a setting too, so its result will not do
                value = float(value) if value != "" else None
            # A null cap is no cap; any other null stands for the default.
            if value is not None or name == "ratio_cap":
                known[name] = value
        return kind(**known)
