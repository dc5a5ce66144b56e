"""What every optimizer promises about a step, on every back end."""

import copy
import doctest
import inspect
import itertools
import pickle
import re

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    CASES,
    CPU,
    DTYPES,
    REFERENCE,
    Backend,
    Run,
    assert_moved_alike,
    assert_same_bits,
    every_case,
    every_fused_backend,
    quickest,
    sampled,
    weights,
)

from mmopt_plugin import CAME, CAMEWrapper, Lion
from mmopt_plugin.optimizers import OPTIMIZERS, report


def test_the_table_has_every_optimizer():
    assert list(dict.fromkeys(case.cls.__name__ for case in CASES)) == list(OPTIMIZERS)


@every_case
@pytest.mark.usefixtures("no_cpu_kernels")
def test_the_docstring_explains_every_argument_and_its_example_runs(case):
    assert re.findall(r"^    (\w+): ", inspect.getdoc(case.cls).partition("Args:")[2], re.MULTILINE) == list(
        inspect.signature(case.cls).parameters
    )
    (example,) = doctest.DocTestFinder(recurse=False).find(case.cls, globs={})
    assert doctest.DocTestRunner().run(example) == (0, 7)


@sampled("case", CASES)
def test_a_step_is_a_good_torch_citizen(case, backend):
    """Closure, gradients, version counters, empty and frozen tensors, and torch's generator."""
    run = Run(case, backend, [(9, 40), (0,), (0, 4), (4, 0), (3,)])
    run.set_gradients(0)
    run.params[-1].grad = None
    grads = [param.grad.clone() for param in run.params[:-1]]
    stale = run.params[0].square().sum()
    random_state = torch.get_rng_state()

    with torch.no_grad():
        assert run.optimizer.step(torch.is_grad_enabled) is True

    assert_same_bits([param.grad for param in run.params[:-1]], grads)
    assert_same_bits(run.params[-1:], run.start[-1:])
    assert run.params[-1] not in run.optimizer.state
    assert torch.equal(random_state, torch.get_rng_state())
    assert report.backends(run.optimizer).keys() <= {backend.name, "reference"}
    assert report.backends(run.optimizer)[backend.name] >= 9 * 40
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@sampled("case, dtype", itertools.product(CASES, DTYPES))
def test_zero_lr_keeps_every_bit(case, backend, dtype):
    run = Run(case, backend, dtype=dtype, lr=0.0, **(dict(fixed_decay=True) if case.name == "CAME" else {}))
    run.params[0].data[0, :4] = torch.tensor([-0.0, 0.0, 1e-7, -1e-40])
    before = run.snapshot()
    assert_same_bits(run.steps(1).params, before)


@sampled("case", CASES)
@pytest.mark.usefixtures("fp32_products")
def test_each_group_is_read_at_each_step(case, backend):
    """Two groups whose settings change, the first with a tensor lr, equal two separate optimizers."""
    together = Run(case, backend, [(9, 40), (9, 40)])
    lr = case.settings.get("lr", 1.0)
    rate = torch.tensor(lr, dtype=torch.float64, device=backend.device)
    groups = [dict(params=together.params[:1], lr=rate), dict(params=together.params[1:], weight_decay=0.5)]
    together.optimizer = case.cls(groups, **case.settings, backend=backend.name)
    together.steps(1)
    rate /= 4
    together.optimizer.param_groups[1]["weight_decay"] = 0.0
    together.steps(1, first=1)

    for index, (first, then) in enumerate(
        [({}, dict(lr=lr / 4)), (dict(weight_decay=0.5), dict(weight_decay=0))]
    ):
        alone = Run(case, REFERENCE, [(9, 40), (9, 40)], **first).steps(1)
        alone.optimizer.param_groups[0].update(then)
        alone.steps(1, first=1)
        assert_moved_alike([together.params[index]], [alone.params[index]], [alone.start[index]])


@sampled("case", CASES, dtype=BF16, simulated=["Lion8bit"])
@pytest.mark.usefixtures("fp32_products")
def test_memory_formats_are_kept_and_change_nothing(case, backend):
    plain = Run(case, REFERENCE, [(9, 40), (4, 6, 3, 3), (9, 40), (9, 40)], torch.bfloat16).steps(2)
    first, second, third, fourth = (
        w.detach() for w in weights([p.shape for p in plain.params], torch.bfloat16)
    )
    padded = torch.zeros(9, 80, dtype=torch.bfloat16, device=backend.device)
    params = [
        first.to(backend.device).t().contiguous().t(),
        second.to(backend.device, memory_format=torch.channels_last),
        padded[:, ::2].copy_(third),
        torch.cat([fourth.new_zeros(1), fourth.flatten()]).to(backend.device)[1:].view(9, 40),
    ]
    strides = [param.stride() for param in params]
    run = Run(case, backend, params=params).steps(2)
    assert [param.stride() for param in params] == strides
    assert not padded[:, 1::2].any()
    assert_moved_alike(run.params, plain.params, plain.start, 2e-2)


@every_case
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"]
)
def test_a_copy_steps_its_own_weights(case, clone):
    run = Run(case, quickest(case, BF16), dtype=BF16).steps(2)
    twin, before = clone(run), run.snapshot()
    twin.steps(2, first=2)
    assert_same_bits(run.params, before)
    assert_same_bits(run.steps(2, first=2).params, twin.params)


@every_case
@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_unusable_gradients_raise_before_any_weight_changes(case, kind):
    run = Run(case, quickest(case), [(9, 40), (4, 4)]).steps(1)
    before, state = run.snapshot(), run.state_tensors()
    if kind == "sparse":
        run.params[1].grad = run.params[1].grad.to_sparse()
    else:
        odd = torch.ones(3, dtype=torch.complex64)
        odd.grad = odd.clone()
        run.optimizer.add_param_group(dict(params=[odd]))
    with pytest.raises(RuntimeError, match=kind):
        run.optimizer.step()
    assert_same_bits(run.params, before)
    assert_same_bits(run.state_tensors(), state)
    assert run.optimizer.state[run.params[0]]["step"] == 1


def _reallocate_weight(run):
    run.params[0].data = run.params[0].data.clone()


def _reallocate_state(run):
    for state in run.optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items() if torch.is_tensor(value)})


def _transpose_storage(run):
    run.params[0].data = run.params[0].data.t().contiguous().t()


def _change_dtype(run):
    run.params[0].data = run.params[0].data.to(
        torch.float64 if run.params[0].element_size() == 4 else torch.float32
    )


def _change_format(run):
    run.optimizer.param_groups[0].update(block_size=7)


def _clear_state(run):
    run.optimizer.state.clear()


def _clear_one_state(run):
    run.optimizer.state[run.params[0]].clear()


def _move_state_in_place(run):
    for value in run.optimizer.state[run.params[0]].values():
        if torch.is_tensor(value):
            value.data = value.data.clone()


def _count_steps_in_a_tensor(run):
    state = run.optimizer.state[run.params[0]]
    state["step"] = torch.tensor(float(state["step"]))


@every_fused_backend
@pytest.mark.parametrize(
    "change",
    [
        _reallocate_weight,
        _reallocate_state,
        _transpose_storage,
        _change_dtype,
        _change_format,
        _clear_state,
        _clear_one_state,
        _move_state_in_place,
        _count_steps_in_a_tensor,
    ],
)
def test_kernels_follow_tensors_that_change_between_steps(change, backend):
    runs = [Run(BY_NAME["CAME8BitWrapper"], each) for each in (backend, REFERENCE)]
    for run in runs:
        for step in range(3):
            run.steps(1, first=step)
            change(run)
    assert_moved_alike(runs[0].params, runs[1].params, runs[0].start)


@every_fused_backend
def test_parameters_may_come_and_go(backend):
    runs = [Run(BY_NAME["CAMEWrapper"], each, [(9, 40), (5, 40), (9, 40)]) for each in (backend, REFERENCE)]
    for run in runs:
        for step, missing in enumerate([[0], [0, 1, 2], [2], []]):
            run.set_gradients(step)
            for index in missing:
                run.params[index].grad = None
            run.optimizer.step()
    assert [runs[0].optimizer.state[param]["step"] for param in runs[0].params] == [2, 3, 2]
    assert_moved_alike(runs[0].params, runs[1].params, runs[0].start)


def test_a_parameter_listed_twice_steps_once():
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    with pytest.warns(UserWarning, match="duplicate"):
        Lion([param, param], lr=0.5).step()
    assert param.tolist() == [-0.5] * 3


@every_case
def test_the_reference_path_never_reads_a_value_on_the_host(case):
    """Meta tensors have no values, so anything that would wait for a GPU raises here."""
    rare = {"CAME": dict(ams_bound=True), "LARS": dict(percentile_clipping=5)}.get(case.name, {})
    params = [
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(9, 40), (7,), (4, 3, 3, 3)]
    ]
    optimizer = case.cls(params, **{**case.settings, **rare, "lr": torch.empty((), device="meta")})
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [2, 2, 2]


def test_the_slower_path_is_announced_once(caplog):
    Run(BY_NAME["Lion"], Backend("auto"), dtype=torch.float64).steps(3)
    (message,) = [record.message for record in caplog.records if "reference path" in record.message]
    assert "torch.float64" in message


def test_a_named_back_end_that_cannot_run_is_an_error():
    param = torch.empty(3, device="meta")
    param.grad = torch.empty_like(param)
    with pytest.raises(RuntimeError, match=r"backend='cpu'.*meta"):
        Lion([param], backend="cpu").step()


def test_a_compiled_step_is_the_same_step():
    eager, compiled = (Run(BY_NAME["CAMEWrapper"], CPU) for _ in range(2))
    compiled.optimizer.step = torch.compile(compiled.optimizer.step, backend="eager")
    assert_same_bits(compiled.steps(3).params, eager.steps(3).params)


def test_trailing_factoring_warns_once_when_it_costs_more_than_adamw(recwarn):
    CAME(weights([(64, 64), (4, 4, 2, 2)]))
    CAMEWrapper(weights([(64, 64, 1, 1)]), lr=1e-3)
    assert not recwarn
    CAME(weights([(64, 64, 1, 1)])).add_param_group(dict(params=weights([(64, 64, 1, 1)])))
    (warning,) = recwarn
    assert "81,920 bytes" in str(warning.message) and "factoring='matrix'" in str(warning.message)


def test_a_parameter_swapped_for_another_on_the_same_memory():
    run = Run(BY_NAME["PytorchLARS"], REFERENCE, momentum=0, weight_decay=0, max_unorm=0).steps(1)
    old, before = run.params[0], run.snapshot()[0]
    (new,) = run.optimizer.param_groups[0]["params"] = [torch.nn.Parameter(old.data)]
    run.optimizer.state[new] = run.optimizer.state.pop(old)
    new.grad = torch.ones_like(new)
    run.optimizer.step()
    torch.testing.assert_close(new.detach(), before - 1)


def test_state_that_shrank_in_place_is_not_overrun():
    run = Run(BY_NAME["Lion"], CPU, [(64,)]).steps(1)
    state = run.optimizer.state[run.params[0]]
    halves = state["exp_avg"].zero_().view(torch.bfloat16)
    state["exp_avg"] = halves[:64]
    run.steps(1)
    assert not halves[64:].any() and state["exp_avg"].dtype == torch.float32


def test_stepping_and_loading_under_inference_mode_do_no_harm():
    run, plain = (Run(BY_NAME["CAME8BitWrapper"], REFERENCE) for _ in range(2))
    run.set_gradients(0)
    with torch.inference_mode():
        run.optimizer.step()
    run.steps(1, first=1)
    with torch.inference_mode():
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_same_bits(run.steps(1, first=2).params, plain.steps(3).params)


def test_a_subclass_sees_the_group_that_it_added():
    class Numbered(Lion):
        def add_param_group(self, param_group):
            super().add_param_group(param_group)
            self.param_groups[-1]["number"] = len(self.param_groups)

    optimizer = Numbered([dict(params=[param]) for param in weights([(2,), (2,)])])
    assert [group["number"] for group in optimizer.param_groups] == [1, 2]
