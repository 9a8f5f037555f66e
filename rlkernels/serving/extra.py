"""The packages of the `serving` extra are imported on first use, so that calibration and the CLI work without them."""

from importlib import import_module, util
from typing import Any


class MissingExtra(ModuleNotFoundError):
    pass


def require(package: str) -> Any:
    if util.find_spec(package) is None:
        raise MissingExtra(f"{package} is not installed: pip install 'rlkernels[serving]'", name=package)
    return import_module(package)
