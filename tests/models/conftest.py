import logging

import pytest

pytest.importorskip("transformers", minversion="5.2")


@pytest.fixture
def said(caplog):
    """`said()` is what was logged about the paths."""
    caplog.set_level(logging.INFO, "rlkernels.integrations.transformers")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("rlkernels"))
