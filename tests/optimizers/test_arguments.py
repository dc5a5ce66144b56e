"""Signatures, and errors that name the bad argument."""

import inspect
import math

import numpy as np
import pytest
import torch
from support.optimizer_cases import BY_NAME, every_case, through_a_file, weights

from mmopt_plugin import CAME, CAMEWrapper, Lion

_CAME_SIX = dict(
    lr=None, eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999), weight_decay=0.0
)
_LION = dict(lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0)
_ADAMW = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, amsgrad=False)
_SGD = dict(lr=None, momentum=0, dampening=0, weight_decay=0, nesterov=False)
_BNB = dict(args=None, min_8bit_size=4096, percentile_clipping=100, max_unorm=0.02)
POSITIONAL = {
    "CAMEWrapper": _CAME_SIX,
    "CAME8BitWrapper": dict(_CAME_SIX, block_size=2048, min_8bit_size=16384),
    "CAME": dict(lr=2e-4, betas=(0.9, 0.999, 0.9999), weight_decay=0.0, weight_decouple=True,
                 fixed_decay=False, clip_threshold=1.0, ams_bound=False, eps1=1e-30, eps2=1e-16),
    "CautiousCAME": dict(lr=1e-3, betas=(0.9, 0.999, 0.9999), eps=(1e-30, 1e-16), weight_decay=0.0),
    "CautiousMuon": dict(lr=1e-3, weight_decay=0.0, momentum=0.95, nesterov=True),
    "AdamW": _ADAMW,
    "AdamW8bit": dict(_ADAMW, optim_bits=32, args=None, min_8bit_size=4096),
    "Lion": _LION,
    "Lion8bit": dict(_LION, args=None, min_8bit_size=4096),
    "CAdamW": dict(lr=5e-6, beta=0.965, weight_decay=3e-2, eps=1e-8),
    "DoWG": dict(r_epsilon=5e-7, clip=0.5),
    "DoWG8bit": dict(r_epsilon=1e-5, clip=0.5),
    "LARS": dict(_SGD, optim_bits=32, **_BNB),
    "LARS8bit": dict(_SGD, **_BNB),
    "LARS32bit": dict(_SGD, **_BNB),
    "PytorchLARS": dict(_SGD, lr=0.01, max_unorm=0.02),
}  # fmt: skip
BAD = {
    "lr": [-1e-3, math.nan, math.inf, "1e-4", torch.tensor(-1.0), torch.ones(2), None],
    "weight_decay": [-0.1, math.nan],
    "betas": [(0.9,), (0.9,) * 4, 0.9, (1.0, 0.9), (0.9, -0.1, 0.9), (math.nan, 0.9), (0.9, 0.9, math.nan)],
    "beta": [1.0, -0.1],
    "eps": [-1.0, (1e-30,), (1e-30, -1.0)],
    "eps1": [-1.0],
    "clip_threshold": [0.0, math.nan],
    "clip": [0.0, -1.0],
    "r_epsilon": [0.0],
    "momentum": [-0.1, 1.0],
    "dampening": [1.5],
    "cautious": ["no"],
    "ns_steps": [0, 2.5],
    "normalize_rows": ["no"],
    "adamw_betas": [(0.9,), (0.9, 1.0)],
    "adamw_eps": [-1.0],
    "step_limit": [0, -1.0, math.nan, True],
    "bias_correction": [None],
    "amsgrad": ["no"],
    "capturable": [True],
    "differentiable": [True],
    "is_paged": [True],
    "block_wise": [False],
    "nesterov": ["false"],
    "optim_bits": [16],
    "percentile_clipping": [0, 101],
    "max_unorm": [-1.0],
    "block_size": [0, 2.5],
    "min_8bit_size": [-1],
    "factoring": ["matrices"],
    "backend": ["cuda"],
    "stochastic_rounding": ["no"],
    "seed": [0.5, None],
}


@every_case
def test_positional_arguments_are_the_originals(case):
    _, *parameters = inspect.signature(case.cls).parameters.values()
    positional = [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(POSITIONAL[case.cls.__name__].items())


@every_case
def test_bad_values_are_named_at_construction_and_in_new_groups(case):
    optimizer = case.cls(weights([(2,)]), **case.settings)
    for name in BAD.keys() & inspect.signature(case.cls).parameters.keys():
        for value in BAD[name]:
            with pytest.raises(ValueError, match=f"(Invalid|Missing) {name}"):
                case.cls(weights([(2,)]), **{**case.settings, name: value})
            with pytest.raises(ValueError, match=f"(Invalid|Missing) {name}"):
                optimizer.add_param_group({"params": weights([(2,)]), name: value})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(TypeError, match="weight_decoy"):
        case.cls(weights([(2,)]), **case.settings, weight_decoy=0.1)


@pytest.mark.parametrize("name", [name for name, given in POSITIONAL.items() if given.get("lr", 1) is None])
def test_a_missing_lr_is_an_error(name):
    with pytest.raises(ValueError, match="Missing lr"):
        BY_NAME[name].cls(weights([(2,)]))


def test_the_error_shows_the_value():
    with pytest.raises(ValueError, match=r"betas\[2\]: 1\.5"):
        CAMEWrapper(weights([(2,)]), lr=1e-3, betas=[0.9, 0.99, 1.5])


def test_both_spellings_of_eps_mean_the_same():
    first, second = weights([(2,), (2,)])
    came = CAME([dict(params=[first]), dict(params=[second], eps=[3e-3, 4e-3])], eps=(1e-3, 2e-3))
    assert [(g["eps1"], g["eps2"]) for g in came.param_groups] == [(1e-3, 2e-3), (3e-3, 4e-3)]
    assert CAMEWrapper([dict(params=[first], eps2=1e-3)], lr=1.0).param_groups[0]["eps"] == (1e-30, 1e-3)


def test_numpy_values_do_not_reach_a_checkpoint():
    optimizer = Lion(weights([(2,)]), lr=np.float32(0.5), betas=[np.float64(0.5), 0.75])
    optimizer.param_groups[0]["lr"] *= np.cos(0)
    group = through_a_file(optimizer.state_dict())["param_groups"][0]
    assert (group["lr"], group["betas"]) == (0.5, (0.5, 0.75))


def test_a_parameter_in_two_groups_is_an_error():
    params = weights([(2,)])
    with pytest.raises(ValueError, match="more than one"):
        Lion([dict(params=params), dict(params=params)])
    with pytest.raises(ValueError, match="more than one"):
        Lion(params).add_param_group(dict(params=params))
