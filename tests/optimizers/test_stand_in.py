"""A call that was written for torch's, bitsandbytes' or lion-pytorch's class works, or is refused by name."""

import inspect
import pkgutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.optimizer_cases import noise, through_a_file

import mmopt_plugin
from mmopt_plugin import AdamW, Lion, Lion8bit

BITSANDBYTES = ("AdamW", "AdamW8bit", "Lion", "Lion8bit", "LARS", "LARS8bit", "LARS32bit")


@pytest.mark.parametrize(
    "path",
    ["torch.optim:AdamW", "lion_pytorch:Lion", *(f"bitsandbytes.optim:{name}" for name in BITSANDBYTES)],
)
def test_every_argument_of_the_original_is_accepted_with_its_default(path):
    pytest.importorskip(path.partition(":")[0])
    original = pkgutil.resolve_name(path)
    _, *theirs = inspect.signature(original).parameters.values()
    settings = {each.name: 0.1 if each.default is each.empty else each.default for each in theirs}
    ours = getattr(mmopt_plugin, original.__name__)
    plain = ours([torch.ones(2)], lr=settings["lr"])
    assert ours([torch.ones(2)], **settings).defaults == plain.defaults


def moved(cls, *arguments, **settings):
    weight = torch.zeros(8)
    optimizer = cls([weight], *arguments, **settings)
    for step in range(4):
        weight.grad = noise((8,), step) / 10**step
        optimizer.step()
        if "betas" in settings:
            settings["betas"][0].mul_(0.5)
    return weight, optimizer


def test_amsgrad_by_position():
    arguments = 0.1, (0.9, 0.5), 1e-8, 0.0, True
    torch.testing.assert_close(moved(AdamW, *arguments)[0], moved(torch.optim.AdamW, *arguments)[0])


def test_betas_in_tensors_are_followed_and_loaded():
    (ours, optimizer), (theirs, original) = (
        moved(cls, lr=0.1, betas=(torch.tensor(0.5), torch.tensor(0.75)))
        for cls in (AdamW, torch.optim.AdamW)
    )
    torch.testing.assert_close(ours, theirs)
    for source in (optimizer, original):
        (resumed := AdamW([ours])).load_state_dict(through_a_file(source.state_dict()))
        assert resumed.param_groups[0]["betas"] == (0.5 / 16, 0.75)
    with pytest.raises(ValueError, match=r"betas\[1\]"):
        AdamW([ours], betas=(torch.tensor(0.5), torch.tensor(1.5)))


def test_lions_further_arguments_add_no_key_to_a_checkpoint():
    """A new key would stop older distributed checkpoints from loading."""
    shared = {"params", "lr", "betas", "weight_decay", "backend", "stochastic_rounding", "seed"}
    shared |= {"algorithm", "format_version"}
    assert Lion([torch.ones(2)], use_triton=True).state_dict()["param_groups"][0].keys() == shared
    assert Lion8bit([torch.ones(2)]).state_dict()["param_groups"][0].keys() == shared | {
        "block_size",
        "min_8bit_size",
    }


@pytest.mark.parametrize(
    ("cls", "group", "settings", "cure"),
    [
        (Lion, {}, dict(decoupled_weight_decay=True), "divide weight_decay by lr"),
        (Lion, {}, dict(optim_bits=8), "use Lion8bit"),
        (Lion, dict(optim_bits=8), {}, "use Lion8bit"),
        (Lion8bit, dict(optim_bits=32), {}, "larger min_8bit_size"),
    ],
)
def test_what_lion_cannot_do_is_refused_with_the_cure(cls, group, settings, cure):
    with pytest.raises(ValueError, match=cure):
        cls([dict(params=[torch.ones(2)], **group)], **settings)


@pytest.fixture
def bitsandbytes():
    library = pytest.importorskip("bitsandbytes")
    yield library
    library.optim.GlobalOptimManager.get_instance().initialize()


def stepped(model, cls, **settings):
    optimizer = cls(model.parameters(), lr=0.01, **settings)
    model(torch.arange(80)).square().mean().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("name", "settings"), [("AdamW8bit", {}), ("Lion8bit", {}), ("LARS8bit", dict(momentum=0.9))]
)
def test_a_stable_embedding_keeps_32_bits_as_in_bitsandbytes(name, settings, bitsandbytes):
    model = torch.nn.Sequential(bitsandbytes.nn.StableEmbedding(80, 64), torch.nn.Linear(64, 64))
    ours = stepped(model, getattr(mmopt_plugin, name), backend="reference", **settings)
    ours.load_state_dict(ours.state_dict())
    theirs = stepped(model, getattr(bitsandbytes.optim, name), **settings)
    for layer, size in zip(model, (4, 1), strict=True):
        momentum = ours.state[layer.weight]["momentum_buffer" if settings else "exp_avg"]
        assert momentum.itemsize == theirs.state[layer.weight]["state1"].itemsize == size


def test_another_override_of_bitsandbytes_is_refused(bitsandbytes):
    model = torch.nn.Embedding(80, 64)
    bitsandbytes.optim.GlobalOptimManager.get_instance().override_config(model.weight, "lr", 0.5)
    with pytest.raises(ValueError, match=r"GlobalOptimManager sets \['lr'\]"):
        stepped(model, mmopt_plugin.AdamW8bit, backend="reference")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_8bit_codes_are_not_taken_for_32bit_state_and_migrate(bitsandbytes, tmp_path):
    """Earlier releases kept a StableEmbedding's state in 8 bits, as they kept a plain one's."""

    def loaded():
        optimizer = stepped(model, mmopt_plugin.AdamW8bit, backend="reference")
        dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
        optimizer.load_state_dict(state)
        return optimizer

    model, manager = torch.nn.Embedding(80, 64), bitsandbytes.optim.GlobalOptimManager.get_instance()
    earlier = stepped(model, mmopt_plugin.AdamW8bit, backend="reference")
    dcp.save(earlier.state_dict(), checkpoint_id=tmp_path)
    manager.register_module_override(model, "weight", dict(optim_bits=32))
    with pytest.raises(ValueError, match="8-bit codes without their scales"):
        loaded()
    manager.override_config(model.weight, "optim_bits", 8)
    torch.testing.assert_close(loaded().state_dict()["state"], earlier.state_dict()["state"], rtol=0, atol=0)
