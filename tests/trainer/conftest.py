import pytest
from support import tiny_pipelines


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    tiny_pipelines.pixart().save_pretrained(root / "pixart")
    tiny_pipelines.sana().save_pretrained(root / "sana")
    return {"pixart": root / "pixart", "sana": root / "sana"}


@pytest.fixture
def photos(tmp_path):
    return tiny_pipelines.write_photos(tmp_path / "my phötos")
