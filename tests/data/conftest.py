import pytest


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / ".cache"
