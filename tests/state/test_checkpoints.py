"""Runs resume exactly, from our checkpoints and other people's; a wrong one changes nothing."""

import copy
import io
import itertools

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    CASES,
    CPU,
    DATA,
    DTYPES,
    ONE_OF_EACH,
    REFERENCE,
    RELEASED,
    WITHOUT_TRITON,
    Case,
    Run,
    assert_moved_alike,
    assert_same_bits,
    quickest,
    sampled,
    through_a_file,
    weights,
)

RECORDED = torch.load(DATA / "checkpoints.pt", weights_only=True)
SHAPES = [(9, 40), (7,)]


@sampled("case, dtype", itertools.product(CASES, DTYPES))
def test_five_steps_and_five_more_equal_ten(case, backend, dtype):
    shapes = SHAPES[:1] if backend.interpreted else SHAPES
    whole = Run(case, backend, shapes, dtype, seed=3).steps(5)
    resumed = Run(case, backend, shapes, dtype, lr=123.0)
    resumed.set_weights(whole.params)
    resumed.optimizer.load_state_dict(through_a_file(whole.optimizer.state_dict()))
    assert_same_bits(resumed.steps(5, first=5).params, whole.steps(5, first=5).params)
    assert_same_bits(resumed.state_tensors(), whole.state_tensors())


@sampled("case", CASES, WITHOUT_TRITON)
def test_loading_rewinds_a_running_optimizer_and_leaves_the_argument_alone(case, backend):
    run = Run(case, backend, SHAPES).steps(2)
    saved, halfway, state = copy.deepcopy(run.optimizer.state_dict()), run.snapshot(), run.state_tensors()
    expected = run.steps(2, first=2).snapshot()
    run.set_weights(halfway)
    run.optimizer.load_state_dict(saved)
    assert_same_bits(run.steps(2, first=2).params, expected)
    assert_same_bits({(i, key): saved["state"][i][key] for i, key in state}, state)
    assert {each["step"] for each in saved["state"].values()} == {2}


def test_storage_settings_come_from_the_constructor_and_the_rest_from_the_checkpoint():
    saved = Run(BY_NAME["Lion8bit"], REFERENCE, lr=0.25, seed=7).steps(1).optimizer.state_dict()
    optimizer = Run(BY_NAME["Lion8bit"], CPU, block_size=10, min_8bit_size=5).optimizer
    optimizer.load_state_dict(saved)
    expected = dict(lr=0.25, seed=7, backend="cpu", block_size=10, min_8bit_size=5, format_version=1)
    assert {key: optimizer.param_groups[0][key] for key in expected} == expected
    assert optimizer.state_dict()["state"][0]["exp_avg_scale"].shape == (9, 4)


def test_load_hooks_run_as_in_torch():
    run, seen = Run(BY_NAME["Lion"], REFERENCE), []
    saved = Run(BY_NAME["Lion"], REFERENCE).steps(1).optimizer.state_dict()
    run.optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    run.optimizer.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    run.optimizer.load_state_dict({"inner": saved})
    assert seen == [1]


SAME_ALGORITHM = [(a, b) for a in CASES for b in CASES if a.algorithm == b.algorithm and a is not b]


@pytest.mark.parametrize(("source", "target"), SAME_ALGORITHM, ids=lambda case: case.name)
def test_classes_of_one_algorithm_load_each_others(source, target):
    shapes = [*SHAPES, (6, 15, 1, 1)]
    original = Run(source, quickest(source), shapes).steps(4)
    modes = {
        key: source.name.startswith("CautiousCAME")
        for key in ("bias_correction", "cautious")
        if source.algorithm == "CAME"
    }
    if modes:
        modes["step_limit"] = 1 if modes["cautious"] else None
    resumed, halfway = Run(target, REFERENCE, shapes, **modes), original.snapshot()
    resumed.set_weights(halfway)
    resumed.optimizer.load_state_dict(through_a_file(original.optimizer.state_dict()))
    code = torch.uint8 if target.name.endswith("4bit") else torch.int8
    quantised = code in {tensor.dtype for tensor in resumed.state_tensors().values()}
    has_momentum = source.name != "LARS"
    assert quantised == (target.bytes_per_parameter < 4 and has_momentum)
    tolerance = max(source.tolerance, target.tolerance)
    assert_moved_alike(
        resumed.steps(2, first=4).params, original.steps(2, first=4).params, halfway, tolerance
    )


def _from_another_shape(case):
    return Run(case, REFERENCE, [(9, 40), (8,)]).steps(1).optimizer.state_dict()


def _from_a_transposed_shape(case):
    return Run(case, REFERENCE, [(40, 9), (7,)]).steps(1).optimizer.state_dict()


def _from_fewer_parameters(case):
    return Run(case, REFERENCE, SHAPES[:1]).steps(1).optimizer.state_dict()


def _from_another_algorithm(case):
    other = BY_NAME["CAdamW" if case.algorithm == "Lion" else "Lion"]
    return Run(other, REFERENCE, SHAPES).steps(1).optimizer.state_dict()


def _from_torch(optimizer_class, steps=1, **settings):
    def saved(case):
        run = Run(case, REFERENCE, SHAPES)
        run.optimizer = optimizer_class(run.params, lr=0.1, **settings)
        return run.steps(steps).optimizer.state_dict()

    return saved


def _from_adam(case):
    saved = _from_torch(torch.optim.Adam, weight_decay=0.1)(case)
    for group in saved["param_groups"]:
        group.setdefault("decoupled_weight_decay", False)  # older torch leaves it out
    return saved


def _edited(edit):
    def saved(case):
        state_dict = Run(case, REFERENCE, SHAPES, lr=0.123).steps(1).optimizer.state_dict()
        edit(state_dict)
        return state_dict

    return saved


# Some key of each algorithm's own. Other people's keys are kept: see test_guests.py.
_UNUSED_BY_A_VECTOR = dict.fromkeys(["exp_avg_res_col", "x0", "grad_norms", "exp_avg_scale"], torch.ones(1))
WRONG = {
    "shape": (_from_another_shape, r"parameter 1 of shape \(7,\).*\(8,\)"),
    "transposed": (_from_a_transposed_shape, r"parameter 0 of shape \(9, 40\).*\(40, 9\)"),
    "count": (_from_fewer_parameters, "has 1 parameters"),
    "algorithm": (_from_another_algorithm, "another algorithm"),
    "adamw": (_from_torch(torch.optim.AdamW), "another algorithm: Adam"),
    "unstepped adamw": (_from_torch(torch.optim.AdamW, steps=0), "another algorithm: Adam"),
    "adam": (_from_adam, "another algorithm: Adam"),
    "sgd": (_from_torch(torch.optim.SGD, momentum=0.9), "another algorithm"),
    "newer": (_edited(lambda s: s["param_groups"][0].update(format_version=2)), "format version 2"),
    "groups": (_edited(lambda s: s["param_groups"].append(s["param_groups"][0])), "2 parameter groups"),
    "setting": (_edited(lambda s: s["param_groups"][0].update(weight_decay=-1)), "weight_decay"),
    "missing": (_edited(lambda s: s["state"][1].popitem()), "parameter 1.*lacks"),
    "extra": (_edited(lambda s: s["state"][1].update(_UNUSED_BY_A_VECTOR)), "parameter 1"),
    "model": (lambda case: torch.nn.Linear(1, 1).state_dict(), "not an optimizer's state dict"),
}
WITH_STATE = BY_NAME.keys() - {"LARS"}


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        pytest.param(case, fault, id=f"{fault}-{case.name}")
        for case in CASES
        for fault in WRONG
        if case.name in (WITH_STATE if fault in ("shape", "transposed", "missing", "extra") else ONE_OF_EACH)
        and not (case.algorithm == "AdamW" and "adamw" in fault)
    ],
)
def test_a_wrong_checkpoint_is_named_and_changes_nothing(case, fault):
    make, message = WRONG[fault]
    if case.name.endswith("4bit"):  # two codes share a byte
        message = message.replace("40, 9", "40, 5")
    run, untouched = (Run(case, quickest(case), SHAPES).steps(2) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        run.optimizer.load_state_dict(make(case))
    assert_same_bits(run.steps(1, first=2).params, untouched.steps(1, first=2).params)


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_older_torchs_checkpoint_that_may_be_adams_is_announced_if_that_matters(decay, caplog):
    case = BY_NAME["AdamW"]
    saved = _from_torch(torch.optim.Adam, weight_decay=decay)(case)
    for group in saved["param_groups"]:
        group.pop("decoupled_weight_decay", None)
    optimizer = Run(case, REFERENCE, SHAPES).optimizer
    optimizer.load_state_dict(saved)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(optimizer.export_state_dict())
    assert caplog.text.count("saves Adam and AdamW alike") == (decay > 0)


def _recorded_run(recorded, backend):
    """The weights are still zeros: hosts may load them after the optimizer."""
    params = [torch.zeros_like(weight, device=backend.device) for weight in recorded["weights"]]
    settings = dict(recorded["config"])
    run = Run(Case(settings.pop("type"), "", 0, settings), backend, params=params)
    if recorded["one_group_per_parameter"]:
        groups = [dict(params=[param]) for param in params]
        run.optimizer = type(run.optimizer)(groups, **settings, backend=backend.name)
    return run


@sampled(
    "name, recording",
    [(recorded["config"]["type"], key) for key, recorded in RECORDED.items()],
    interpreted=[],
    simulated=["Lion"],
)
@pytest.mark.parametrize("saved_again", [False, True])
def test_the_originals_checkpoints_take_the_recorded_next_step(name, recording, saved_again, backend):
    recorded = RECORDED[recording]
    run = _recorded_run(recorded, backend)
    run.optimizer.load_state_dict(recorded["state_dict"])
    if saved_again:
        run.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    run.set_weights(recorded["weights"])
    for index, (param, grad) in enumerate(zip(run.params, recorded["grads"], strict=True)):
        param.grad = None if index in recorded["frozen"] else grad.to(backend.device)
    run.optimizer.step()
    assert_moved_alike(
        run.params, recorded["expected"], recorded["weights"], 2e-2 if "8bit" in recording else 1e-3
    )


def test_onetrainers_name_for_sanas_8bit_codes_is_read():
    recorded = RECORDED["sana_came_8bit"]
    renamed = copy.deepcopy(recorded["state_dict"])
    coded = [state["exp_avg"] for state in renamed["state"].values() if isinstance(state["exp_avg"], list)]
    for chunks in coded:
        for chunk in chunks:
            chunk["value"] = chunk.pop("data")
    sanas, onetrainers = _recorded_run(recorded, REFERENCE), _recorded_run(recorded, REFERENCE)
    sanas.optimizer.load_state_dict(recorded["state_dict"])
    onetrainers.optimizer.load_state_dict(renamed)
    assert coded
    assert_same_bits(onetrainers.state_tensors(), sanas.state_tensors())


def test_trailing_state_is_announced_in_one_line(caplog):
    optimizer = _recorded_run(RECORDED["pixart_came"], REFERENCE).optimizer
    caplog.clear()
    for _ in range(2):
        optimizer.load_state_dict(RECORDED["pixart_came"]["state_dict"])
    assert ["3 parameters" in record.message for record in caplog.records] == [True]


def test_a_lion_element_that_the_original_froze_moves_again():
    saved = copy.deepcopy(RECORDED["sana_lion"]["state_dict"])
    saved["state"][0]["exp_avg"][0, 0] = float("nan")
    run = _recorded_run(RECORDED["sana_lion"], REFERENCE)
    with pytest.warns(UserWarning, match="'exp_avg' of parameter 0"):
        run.optimizer.load_state_dict(saved)
    assert (run.steps(1).params[0] != 0).all()


def test_came_pytorchs_half_precision_state_is_widened():
    theirs = Run(BY_NAME["CAME"], REFERENCE, dtype=torch.bfloat16)
    theirs.optimizer = pytest.importorskip("came_pytorch").CAME(theirs.params, lr=1e-3)
    saved = theirs.steps(2).optimizer.state_dict()
    saved["state"][0] = {k: v.bfloat16() if torch.is_tensor(v) else v for k, v in saved["state"][0].items()}
    ours = Run(BY_NAME["CAME"], REFERENCE, dtype=torch.bfloat16)
    ours.optimizer.load_state_dict(saved)
    assert_same_bits([ours.state_tensors()[0, "exp_avg"]], [saved["state"][0]["exp_avg"].float()])


def test_pytorch_optimizers_running_maximum_is_squared():
    theirs, ours = (Run(BY_NAME["CAME"], REFERENCE, SHAPES) for _ in range(2))
    theirs.optimizer = pytest.importorskip("pytorch_optimizer").CAME(theirs.params, ams_bound=True)
    ours.optimizer.load_state_dict(theirs.steps(3).optimizer.state_dict())
    expected = Run(BY_NAME["CAME"], REFERENCE, SHAPES, ams_bound=True).steps(3).state_tensors()
    for index in range(2):
        key = index, "max_exp_avg_sq"
        torch.testing.assert_close(ours.state_tensors()[key], expected[key], rtol=1e-4, atol=0)
    assert ours.optimizer.state[ours.params[0]]["step"] == 3


def test_bitsandbytes_8bit_momentum_is_decoded():
    settings = dict(lr=0.1, momentum=0.9, max_unorm=0.02, min_8bit_size=64)
    theirs, ours = (Run(Case("LARS32bit", "", 0, settings), REFERENCE) for _ in range(2))
    theirs.optimizer = pytest.importorskip("bitsandbytes.optim").LARS8bit(theirs.params, **settings)
    ours.optimizer.load_state_dict(theirs.steps(1).optimizer.state_dict())
    momentum = theirs.params[0].grad
    assert_moved_alike([ours.state_tensors()[0, "momentum_buffer"]], [momentum], [0 * momentum], 3e-2)


@sampled("case", RELEASED, WITHOUT_TRITON)
def test_format_version_1_keeps_loading(case, backend):
    """The file is never written again. A later format adds its own file, and a migration."""
    recorded = torch.load(DATA / "format_1.pt", weights_only=True)[case.name]
    run = Run(case, backend, params=weights([weight.shape for weight in recorded["weights"]]), lr=123.0)
    run.set_weights(recorded["weights"])
    run.optimizer.load_state_dict(recorded["state_dict"])
    saved = {
        (i, k): v
        for i, s in recorded["state_dict"]["state"].items()
        for k, v in s.items()
        if torch.is_tensor(v)
    }
    assert_same_bits(run.state_tensors(), saved)
    for param, grad in zip(run.params, recorded["grads"], strict=True):
        param.grad = grad
    run.optimizer.step()
    assert_moved_alike(run.params, recorded["expected"], recorded["weights"])


def test_an_optimizer_built_from_anothers_groups_loads_its_own_checkpoint():
    run = Run(BY_NAME["Lion"], REFERENCE)
    run.optimizer = BY_NAME["PytorchLARS"].cls(run.optimizer.param_groups, momentum=0.9)
    run.optimizer.load_state_dict(run.steps(1).optimizer.state_dict())
    assert run.optimizer.param_groups[0]["algorithm"] == "LARS"


@pytest.mark.parametrize("name", ["RMSprop32bit", "Adagrad32bit", "Lion32bit", "AdamW32bit"])
def test_other_bitsandbytes_optimizers_do_not_pass_for_lars(name):
    theirs = Run(BY_NAME["LARS32bit"], REFERENCE)
    theirs.optimizer = getattr(pytest.importorskip("bitsandbytes.optim"), name)(theirs.params, lr=0.1)
    with pytest.raises(ValueError, match="another algorithm"):
        Run(BY_NAME["LARS32bit"], REFERENCE).optimizer.load_state_dict(theirs.steps(1).optimizer.state_dict())


def test_a_bitsandbytes_lars_that_never_stepped_is_still_lars():
    theirs = pytest.importorskip("bitsandbytes.optim").LARS32bit(weights([(9, 40)]), 0.1, 0.8, dampening=0.1)
    optimizer = Run(BY_NAME["LARS32bit"], REFERENCE).optimizer
    optimizer.load_state_dict(theirs.state_dict())
    assert (optimizer.param_groups[0]["momentum"], optimizer.param_groups[0]["dampening"]) == (0.8, 0.1)


def test_live_groups_that_a_wrapper_saves_load_as_plain_values():
    optimizer = Run(BY_NAME["CautiousCAME"], REFERENCE, SHAPES).optimizer
    torch.save(dict(optimizer.param_groups[0], params=[]), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["cautious"] is True and set(map(type, loaded)) == {str}
