"""An endpoint handler that verifies claims and scores rollouts. Manual: docs/serving.md."""

from rlkernels import _former_modules
from rlkernels.serving.calibration import ConformalCalibrator
from rlkernels.serving.handler import EndpointHandler
from rlkernels.serving.request import BadRequest

__all__ = ["BadRequest", "ConformalCalibrator", "EndpointHandler"]

_former_modules.keep_former_names()
