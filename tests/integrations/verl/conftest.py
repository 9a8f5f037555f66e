import pytest

from tests.models.support import tiny_model


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder
