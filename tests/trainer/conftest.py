import importlib

import pytest


@pytest.fixture(scope="session")
def _tiny():
    """Imported late: pytest may load this file before the simulated devices, which must come before torch."""
    return importlib.import_module("support.tiny_pipelines")


@pytest.fixture(scope="session")
def pipelines(_tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    _tiny.pixart().save_pretrained(root / "pixart")
    _tiny.sana().save_pretrained(root / "sana")
    return {"pixart": root / "pixart", "sana": root / "sana"}


@pytest.fixture
def photos(_tiny, tmp_path):
    return _tiny.write_photos(tmp_path / "my phötos")
