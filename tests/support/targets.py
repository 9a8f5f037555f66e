"""The backends that this machine has."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

import torch

from rlkernels.backends.cpu import INSTRUCTION_SETS

DATA = Path(__file__).parents[1] / "data"


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    isa: str | None = None

    def __str__(self):
        return f"{self.backend}-{self.isa or self.device}"

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


REFERENCE = Target("reference")
KERNELS = [Target("cpu", isa=isa) for isa in INSTRUCTION_SETS]
if importlib.util.find_spec("triton"):
    KERNELS.append(Target("triton", "cuda" if torch.cuda.is_available() else "cpu"))
TARGETS = [REFERENCE, *KERNELS, *([Target("reference", "cuda")] if torch.cuda.is_available() else [])]
