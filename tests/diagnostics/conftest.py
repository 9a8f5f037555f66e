import shutil

import pytest

from tests.support.reports import DATA


@pytest.fixture
def run(tmp_path):
    """A copy of the sample run."""
    return shutil.copytree(DATA / "run", tmp_path / "run")


@pytest.fixture
def trajectories(tmp_path):
    """A copy of the sample episodes."""
    return shutil.copytree(DATA / "trajectories", tmp_path / "trajectories")
