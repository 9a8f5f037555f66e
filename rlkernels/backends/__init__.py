"""Chooses a backend. Triton is imported on first use."""

import contextlib
import functools
import importlib
import os
import warnings
from typing import cast

import torch
from torch import Tensor

from rlkernels._checks import check_choice
from rlkernels.backends.interface import Backend

NAMES = ("cpu", "triton", "reference")
_FASTEST = {"cpu": "cpu", "cuda": "triton"}
OLDEST_TRITON = (3, 6)
_REMEDIES = {
    "cpu": "The C++ module is missing if the install found no compiler. Install g++ and Python's headers, then "
    "install rlkernels again with RLKERNELS_BUILD_CPP=1 and pip's --force-reinstall --no-deps --no-cache-dir",
    "triton": "Install torch 2.11 or later for CUDA or ROCm, which brings a Triton that fits it",
}


def select(name: str | None, values: Tensor) -> Backend:
    """The backend for `values`. One that is named, here or in RLKERNELS_BACKEND, runs or raises."""
    source = "backend"
    if name is None:
        name, source = os.environ.get("RLKERNELS_BACKEND") or None, "RLKERNELS_BACKEND"
    if name is None:
        return (
            load("reference")
            if values.dtype is torch.float64
            else _default("cpu" if values.is_cpu else values.device.type)
        )

    check_choice(source, name, NAMES)
    backend = load(name)
    if name == "reference":
        return backend
    if values.dtype is torch.float64:
        raise ValueError(f"{source}={name!r} does not compute in float64; cast to float32 or use 'reference'")
    if name == "cpu" and not values.is_cpu:
        raise ValueError(f"{source}='cpu' needs CPU tensors; got {values.device}")
    if name == "triton" and not values.is_cuda and not (values.is_cpu and triton_is_interpreted()):
        raise ValueError(f"{source}='triton' needs CUDA or ROCm tensors, or TRITON_INTERPRET=1; got {values.device}")
    return backend


@functools.cache
def load(name: str) -> Backend:
    if name == "reference":
        return cast(Backend, importlib.import_module(f"{__name__}.reference"))
    try:
        if name == "triton":
            _check_triton()
        else:
            # By itself, so that its absence is not reported as a circular import.
            importlib.import_module("rlkernels._C")
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except ImportError as error:
        raise ImportError(f"the {name!r} backend of rlkernels cannot be loaded: {error}. {_REMEDIES[name]}") from error


def _check_triton() -> None:
    """Asks the module, since ROCm's packages of it have other names."""
    version = getattr(importlib.import_module("triton"), "__version__", "0.0")
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
        raise ImportError("the kernels need Triton {}.{} or later, and this is {}".format(*OLDEST_TRITON, version))


def triton_is_interpreted() -> bool:
    load("triton")
    from rlkernels.backends.triton.launch import INTERPRETED

    return INTERPRETED


@functools.cache
def _default(device_type: str) -> Backend:
    try:
        return load(_FASTEST.get(device_type, "reference"))
    except ImportError as error:
        warnings.warn(f"{error}. Until then, the slower reference runs in its place.", RuntimeWarning, stacklevel=2)
        return load("reference")


# The C++ module must be loaded before a fork in order to notice it. `select` reports a failure.
with contextlib.suppress(ImportError):
    load("cpu")
