"""A checkpoint is data: loading one runs nothing that it holds."""

import os
from collections import Counter

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim import ReduceOnPlateauLR
from support import toy

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint


class Call:
    """Pickles as a call of a function."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_everything_that_mmengine_saves_comes_back(tmp_path):
    plateau = ReduceOnPlateauLR(torch.optim.SGD([torch.zeros(1)], lr=1)).state_dict()
    plain = dict(
        score=np.float32(0.5),
        meta=ConfigDict(classes=("é", "b")),
        steps=Counter([1, 1]),
        ids={1},
        plateau=plateau,
    )
    arrays = dict(palette=np.arange(6, dtype=np.uint8), names=np.array(["cat", "dog"]))
    torch.save(
        dict(plain, history=HistoryBuffer([1.0, 3.0], [1, 1]), empty=HistoryBuffer(), **arrays),
        tmp_path / "c.pth",
    )
    allowed_before = set(torch.serialization.get_safe_globals())

    loaded = load_checkpoint(tmp_path / "c.pth")
    assert {key: loaded[key] for key in plain} == plain
    assert loaded["history"].statistics("mean") == 2
    np.testing.assert_equal({key: loaded[key] for key in arrays}, arrays)
    assert set(torch.serialization.get_safe_globals()) == allowed_before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda marker: Call(os.mkdir, str(marker)), "mkdir"),
        (lambda marker: Call(getattr, HistoryBuffer, "__init__"), "__init__"),
        (lambda marker: Call(getattr, HistoryBuffer.min, "__globals__"), "__globals__"),
        (lambda marker: np.array([{}], dtype=object), "NumPy array of object"),
    ],
)
def test_anything_else_is_refused(tmp_path, content, message):
    torch.save(dict(state_dict={}, extra=content(tmp_path / "marker")), tmp_path / "c.pth")
    with pytest.raises(ConfigError, match=message):
        toy.train(
            toy.settings(tmp_path, load_from=str(tmp_path / "c.pth"), hooks=[dict(type="SafeResumeHook")])
        )
    assert not (tmp_path / "marker").exists()


def test_a_config_inside_a_checkpoint_is_not_run(tmp_path):
    hooks = [dict(type="SafeResumeHook")]
    toy.train(toy.settings(tmp_path, epochs=1, hooks=hooks))
    checkpoint = load_checkpoint(tmp_path / "epoch_1.pth")
    checkpoint["meta"]["config"] = f"import os\nos.mkdir({str(tmp_path / 'marker')!r})"
    torch.save(checkpoint, tmp_path / "epoch_1.pth")
    assert len(toy.train(toy.settings(tmp_path, epochs=2, hooks=hooks, resume=True)).record.losses) == 4
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file_is_named(tmp_path, kept):
    torch.save(torch.zeros(100), path := tmp_path / "cut.pth")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ConfigError, match=r"cut\.pth is damaged"):
        load_checkpoint(path)


@pytest.mark.parametrize("where", ["torch.load", "zipfile.ZipExtFile.read"])
@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_host_without_room_is_no_damage(where, allocate, tmp_path, monkeypatch):
    torch.save(torch.zeros(100), tmp_path / "c.pth")
    monkeypatch.setattr(where, lambda *_, **__: allocate(2**60))
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        load_checkpoint(tmp_path / "c.pth")
    assert "damaged" not in str(raised.value)
