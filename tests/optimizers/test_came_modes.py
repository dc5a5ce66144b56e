"""CAME's factoring rules and modes: what is saved of them, and what users are told."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as dcp_state
from support.optimizer_cases import (
    BY_NAME,
    DATA,
    REFERENCE,
    WITHOUT_TRITON,
    Run,
    assert_same_bits,
    noise,
    sampled,
    weights,
)

from mmopt_plugin import CAME, CAMEWrapper, CautiousCAME


@pytest.mark.parametrize("name", ["CAMEWrapper", "CAME8BitWrapper", "CAME"])
def test_the_released_classes_save_no_new_key(name):
    """Distributed checkpoints are asked for every key of the running optimizer."""
    (released,) = torch.load(DATA / "format_1.pt", weights_only=True)[name]["state_dict"]["param_groups"]
    optimizer = Run(BY_NAME[name], REFERENCE).optimizer
    assert (
        optimizer.state_dict()["param_groups"][0].keys()
        == optimizer.param_groups[0].keys()
        == released.keys()
    )


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("saved_name", ["CAME8BitWrapper", "CautiousCAME"])
@pytest.mark.parametrize("name", ["CAME8BitWrapper", "CautiousCAME"])
def test_a_distributed_checkpoint_loads_into_any_mode(saved_name, name, flatten, tmp_path, caplog):
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def stepped(name, steps):
        model = torch.nn.ParameterList(weights([(9, 40)]))
        run = Run(BY_NAME[name], REFERENCE, params=list(model)).steps(steps)
        return model, run, dcp_state.get_optimizer_state_dict(model, run.optimizer, options=options)

    (_, first, saved), (model, second, loaded) = stepped(saved_name, 3), stepped(name, 1)
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(model, second.optimizer, loaded, options=options)
    if (saved_name, name) == ("CautiousCAME", "CAME8BitWrapper"):  # the correction moves into the state
        exported = (run.optimizer.export_state_dict()["state"] for run in (second, first))
        torch.testing.assert_close(*exported)
    else:
        assert_same_bits(second.state_tensors(), first.state_tensors())
    assert second.optimizer.param_groups[0].get("cautious", False) is (name == "CautiousCAME")
    assert ("continues with" in caplog.text) == (name != saved_name)


def test_a_factoring_that_comes_with_a_checkpoint_is_announced(caplog):
    saved = Run(BY_NAME["CAME8BitWrapper"], REFERENCE, [(8, 4, 3, 3)]).steps(1).optimizer.state_dict()
    optimizer = Run(BY_NAME["CautiousCAME"], REFERENCE, [(8, 4, 3, 3)]).optimizer
    optimizer.load_state_dict(saved)
    assert "CautiousCAME uses factoring='matrix'" in caplog.text


def test_adamws_mask_comes_from_the_constructor_and_a_change_is_announced(caplog):
    plain, cautious = (
        Run(BY_NAME["AdamW"], REFERENCE, cautious=flag).steps(1).optimizer for flag in (False, True)
    )
    cautious.load_state_dict(plain.state_dict())
    assert cautious.param_groups[0]["cautious"] and "continues with cautious=True" in caplog.text
    cautious.export_state_dict()
    assert "continues with cautious=False" in caplog.text


@pytest.mark.parametrize("saved_corrected", [False, True])
def test_turning_the_correction_off_keeps_the_step_size_and_on_announces_its_factor(saved_corrected, caplog):
    case, settings = (
        BY_NAME["CAMEWrapper"],
        dict(weight_decay=0.0, clip_threshold=1e-3),
    )  # always clipped, so u is alike
    kept = Run(case, REFERENCE, bias_correction=saved_corrected, **settings).steps(30)
    changed, halfway = Run(case, REFERENCE, bias_correction=not saved_corrected), kept.snapshot()[0]
    changed.set_weights([halfway])
    with pytest.warns(UserWarning, match=f"bias_correction={not saved_corrected}"):
        changed.optimizer.load_state_dict(kept.optimizer.state_dict())
    (factor,) = re.findall(r"factor of ([\d.]+\d)", caplog.text) or [1]
    assert (factor == 1) == saved_corrected
    moved = [(run.steps(1, first=30).snapshot()[0] - halfway).norm().item() for run in (changed, kept)]
    assert moved[0] / moved[1] == pytest.approx(float(factor), rel=0.03 if saved_corrected else 0.01)


def test_the_originals_count_as_uncorrected_and_an_unchanged_run_is_quiet(caplog):
    theirs, ours = Run(BY_NAME["CAME"], REFERENCE), Run(BY_NAME["CautiousCAME"], REFERENCE).steps(1)
    ours.optimizer.load_state_dict(ours.optimizer.state_dict())
    assert not caplog.text
    theirs.optimizer = pytest.importorskip("came_pytorch").CAME(theirs.params, lr=1e-3)
    with pytest.warns(UserWarning, match="bias_correction=True.*factor.*cautious=True"):
        ours.optimizer.load_state_dict(theirs.steps(2).optimizer.state_dict())
    with pytest.warns(UserWarning, match="cautious=False"):
        ours.optimizer.export_state_dict()


@pytest.mark.parametrize(
    ("cls", "rule"), [(CAMEWrapper, "'matrix', which is Sana's"), (CAME, "'trailing', which is PixArt's")]
)
def test_the_log_names_the_rule_only_where_the_rules_differ(cls, rule, caplog):
    optimizer = cls(weights([(200, 200), (7,)]), lr=1e-3)
    assert not caplog.text
    for _ in range(2):
        optimizer.add_param_group(dict(params=weights([(8, 4, 2, 2)])))
    assert [rule in message for message in caplog.messages] == [True]


@sampled("name", ["CautiousCAME", "AdamW"], interpreted=BY_NAME, simulated=["AdamW"], slow=True)
def test_rows_without_a_gradient_do_not_inflate_a_cautious_step(name, backend):
    free = dict(step_limit=None) if name == "CautiousCAME" else {}
    run = Run(BY_NAME[name], backend, [(100, 40)], weight_decay=0.0, cautious=True, **free)
    plain = Run(BY_NAME[name], backend, [(100, 40)], weight_decay=0.0, cautious=False, **free)
    for each in (run, plain):  # at the first step, all that have a gradient agree with it
        each.set_gradients(0)
        each.params[0].grad[2:] = 0
        each.optimizer.step()
    torch.testing.assert_close(run.params, plain.params)
    assert_same_bits([run.snapshot()[0][2:]], [run.start[0][2:]])


@sampled(name="CautiousCAME", slow=True)
def test_step_limit_holds_back_elements_whose_gradient_is_steady(backend):
    furthest = {}
    for limit in (None, 1):
        run = Run(
            BY_NAME["CautiousCAME"],
            backend,
            [(20, 40)],
            weight_decay=0.0,
            betas=(0.1, 0.9, 0.1),
            step_limit=limit,
        )
        for _ in range(5):
            before = run.snapshot()[0]
            run.steps(1)
        furthest[limit] = (run.snapshot()[0] - before).abs().max().item() / 1e-2
    assert furthest[None] > 100 and furthest[1] == pytest.approx(1, rel=1e-4)


@sampled(
    "name, settings, most",
    [("CautiousCAME", {}, 1.001), ("CautiousMuon", {}, 6), ("AdamW8bit", dict(cautious=True), 4.5)],
    WITHOUT_TRITON,
)
def test_a_gradient_that_changes_sign_moves_no_weight_far(name, settings, most, backend):
    """Only one element then agrees with its momentum, and it must not take the whole tensor's step."""
    run = Run(BY_NAME[name], backend, [(64, 64), (512,)], weight_decay=0.0, **settings)
    for step in range(30):
        before = run.snapshot()
        for param in run.params:
            param.grad = noise(param.shape, 0) * (1 if step < 25 else -0.1)
            param.grad.view(-1)[0] = 1.0
        run.optimizer.step()
        assert (
            max((now - then).abs().max() for now, then in zip(run.params, before, strict=True)) < most * 1e-2
        )


def test_step_limit_comes_from_the_constructor_and_adds_no_entry_to_a_distributed_checkpoint(
    tmp_path, caplog
):
    free, limited = (
        Run(BY_NAME["CautiousCAME"], REFERENCE, step_limit=limit).steps(1).optimizer for limit in (None, 1)
    )
    dcp.save(free.state_dict(), checkpoint_id=tmp_path)
    dcp.load(template := limited.state_dict(), checkpoint_id=tmp_path)
    limited.load_state_dict(template)
    assert limited.param_groups[0]["step_limit"] == 1 and "continues with step_limit=1" in caplog.text
    free.load_state_dict(limited.state_dict())
    assert "step_limit" not in free.param_groups[0] and "continues with step_limit=None" in caplog.text


def test_a_corrected_first_step_is_about_the_lr_for_matrices_and_vectors_alike():
    run = Run(BY_NAME["CautiousCAME"], REFERENCE, [(64, 64), (64,)], weight_decay=0.0, step_limit=None).steps(
        1
    )
    assert isinstance(run.optimizer, CautiousCAME)
    for now, start in zip(run.snapshot(), run.start, strict=True):
        assert (now - start).square().mean().sqrt().item() == pytest.approx(1e-2, rel=0.15)
