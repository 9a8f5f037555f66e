"""Reads a model's folder without running its code or unpickling anything."""

import hashlib
import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlkernels._checks import brief, check_choice, finite_number
from rlkernels._files import json_files
from rlkernels._files.errors import InputError, naming
from rlkernels._files.extras import require
from rlkernels._files.paths import user_path

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DEFAULT_MAX_TOKENS = 16_384
CALIBRATION_FILE = "calibration.json"
CANARY_FILE = "canary.json"
CONFIG_FILE = "config.json"
MANIFEST_FILE = "manifest.json"
MAX_FILE_BYTES = 256 * 2**20
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OWN_LOADER = "a classifier with its own loader plugs in through logits_fn"


def find_folder(path: str | os.PathLike[str], *, with_weights: bool) -> Path:
    """The folder itself, or the local copy of a model on the hub."""
    if (folder := user_path(path)).is_dir():
        return folder
    if not isinstance(path, str) or folder.exists() or not _HUB_NAME.fullmatch(path):
        raise InputError(f"{path} is not a folder")
    wanted = ["*.json", "*.txt", "*.model", *(["model*.safetensors"] if with_weights else [])]
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(path, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a folder, and the hub did not give it: {_summary(error)}") from error


def task_of(folder: Path) -> str:
    """`verify` for a sequence classifier, `score` for a causal language model."""
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds an adapter; merge it into its model, or note that {_OWN_LOADER}")
    if not (folder / CONFIG_FILE).exists():
        raise InputError(f"{folder} has no {CONFIG_FILE}")
    config = read_object(folder / CONFIG_FILE)
    if not _all_names(listed := config.get("architectures") or []):
        raise InputError(f"{folder / CONFIG_FILE}: architectures must be a list of names; got {brief(listed)}")
    architectures = set(listed)
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        if config.get("problem_type") not in (None, "single_label_classification"):
            raise InputError(f"{folder} is a model for {config['problem_type']}; Verify needs one true label a request")
        return "verify"
    if architectures & set(
        require("transformers").models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    ):
        return "score"
    raise InputError(
        f"{folder} must hold a sequence classifier or a causal language model that Transformers knows, but its "
        f"architectures are {sorted(architectures)}; {_OWN_LOADER}"
    )


def load_model(folder: Path, task: str, device: str | torch.device | None, dtype: str | torch.dtype | None) -> Any:
    transformers = require("transformers")
    device = _checked_device(device)
    if dtype is None:
        # Most CPUs emulate 16-bit products, slowly.
        dtype = torch.float32 if device.type == "cpu" else "auto"
    elif dtype not in DTYPES.values():
        check_choice("dtype", str(dtype), DTYPES)
        dtype = DTYPES[str(dtype)]
    weights = [path.name for path in _weight_files(folder)]
    loader = transformers.AutoModelForCausalLM if task == "score" else transformers.AutoModelForSequenceClassification
    version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    options = {"dtype" if version >= (4, 56) else "torch_dtype": dtype}
    with loading(folder, [CONFIG_FILE]):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with loading(folder, [CONFIG_FILE, "generation_config.json", *weights]):
        model, report = loader.from_pretrained(
            folder, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder} lacks weights, which would be random: {brief(missing)}; {_OWN_LOADER}")
    return model.to(device).eval()


def token_limit(requested: int | None, tokenizer_limit: int | None, model: Any = None) -> int:
    limits = [tokenizer_limit, None if model is None else _position_limit(model)]
    own = min((limit for limit in limits if limit is not None and limit > 0), default=None)
    if requested is None:
        return min(DEFAULT_MAX_TOKENS, own or DEFAULT_MAX_TOKENS)
    if own is not None and requested > own:
        raise InputError(f"max_tokens is {requested:,}, but the model takes at most {own:,} tokens")
    return requested


def manifest_sha256(folder: Path) -> str | None:
    path = folder / MANIFEST_FILE
    digest = read_object(path).get("weights_sha256") if path.exists() else None
    if digest is not None and not (isinstance(digest, str) and re.fullmatch("[0-9a-fA-F]{64}", digest)):
        raise InputError(f"{path}: weights_sha256 must be 64 hexadecimal digits; got {brief(digest)}")
    return digest


def weights_sha256(folder: Path) -> str:
    """Of the weights' file, or of its shards joined in the order of their names."""
    digest = hashlib.sha256()
    for path in _weight_files(folder):
        with path.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS_FILE).exists():
        return [folder / _WEIGHTS_FILE]
    if not (folder / _SHARD_INDEX_FILE).exists():
        raise InputError(f"{folder} has no {_WEIGHTS_FILE}; pickled weights are never loaded")
    shards = read_object(folder / _SHARD_INDEX_FILE).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    # Transformers would unpickle any other shard that the index names.
    if not (names and _all_names(names) and all(name.endswith(".safetensors") for name in names)):
        raise InputError(f"{folder / _SHARD_INDEX_FILE} must name .safetensors files; pickled weights are never loaded")
    return [folder / name for name in sorted(set(names))]


def _all_names(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _position_limit(model: Any) -> int | None:
    # RoBERTa and its kin number their positions from after the padding's.
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(positions, torch.nn.Embedding) and positions.padding_idx is not None:
        return positions.num_embeddings - positions.padding_idx - 1
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    with naming(Path(model.name_or_path, CONFIG_FILE)):
        return None if limit is None else int(finite_number("the number of positions", limit))


def _checked_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"the device {device!r} cannot be used: {_summary(error)}") from error


@contextmanager
def loading(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Blames the named files for any failure: given a bad file, Transformers raises errors of every type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        present = ", ".join(name for name in names if (folder / name).exists())
        raise InputError(f"{folder}: {present} could not be loaded: {_summary(error)}") from error


def _summary(error: Exception) -> str:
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
