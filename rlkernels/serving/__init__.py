"""An endpoint handler that verifies claims and scores rollouts. Manual: docs/serving.md."""

from rlkernels.serving.calibration import ConformalCalibrator
from rlkernels.serving.fields import BadRequest
from rlkernels.serving.handler import EndpointHandler

__all__ = ["BadRequest", "ConformalCalibrator", "EndpointHandler"]
