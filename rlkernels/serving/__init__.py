"""An endpoint handler that verifies claims and scores rollouts. Manual: docs/serving.md."""

from rlkernels.serving.calibration import ConformalCalibrator
from rlkernels.serving.handler import EndpointHandler
from rlkernels.serving.request import BadRequest

__all__ = ["BadRequest", "ConformalCalibrator", "EndpointHandler"]
