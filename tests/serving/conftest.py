import shutil

import pytest

from rlkernels.serving import EndpointHandler
from tests.serving import support


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    return support.save(support.classifier(), tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="session")
def lm_folder(tmp_path_factory):
    return support.save(support.causal_lm(), tmp_path_factory.mktemp("lm"))


@pytest.fixture
def folder(classifier_folder, tmp_path):
    """A copy of the classifier that a test may change."""
    return shutil.copytree(classifier_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def verifier(classifier_folder):
    return EndpointHandler(classifier_folder, device="cpu")


@pytest.fixture(scope="session")
def scorer(lm_folder):
    return EndpointHandler(lm_folder, device="cpu")
