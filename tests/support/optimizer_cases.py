"""The table that drives every test of the contract. A new optimizer adds one row to CASES."""

import importlib.util
import io
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import mmopt_plugin

DATA = Path(__file__).parents[1] / "data"
FP32, BF16, FP16 = DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HALF_DTYPES = [BF16, FP16]


@dataclass(frozen=True)
class Case:
    name: str
    algorithm: str
    bytes_per_parameter: float
    settings: dict = field(default_factory=dict)
    # The error in movement that quantised state may cause, against exact arithmetic or another back end.
    tolerance: float = 1e-3

    @property
    def cls(self):
        """A second row for a class has a suffix."""
        return getattr(mmopt_plugin, self.name.partition("-")[0])

    @property
    def skips_whole_tensors(self):
        return self.algorithm not in ("Lion", "CAdamW", "AdamW") or self.settings.get("cautious", False)


_SMALL_BLOCKS = dict(min_8bit_size=64, block_size=24)
_CAME = dict(lr=1e-2, weight_decay=0.1)
_DOWG = dict(r_epsilon=0.5, weight_decay=0.01)
_LARS = dict(lr=1.0, momentum=0.9, weight_decay=0.01)
CASES = [
    Case("CAMEWrapper", "CAME", 4.05, _CAME),
    Case("CAME8BitWrapper", "CAME", 1.05, {**_CAME, **_SMALL_BLOCKS}, 2e-2),
    Case("CAME", "CAME", 4.05, _CAME),
    Case("CautiousCAME", "CAME", 1.05, {**_CAME, **_SMALL_BLOCKS}, 8e-2),
    Case("CautiousCAME-4bit", "CAME", 0.553, {**_CAME, **_SMALL_BLOCKS, "optim_bits": 4}, 0.25),
    Case("CautiousMuon", "Muon", 1.05, {**_CAME, **_SMALL_BLOCKS}, 8e-2),
    Case("AdamW", "AdamW", 8.05, _CAME),
    Case("AdamW8bit", "AdamW", 2.1, {**_CAME, **_SMALL_BLOCKS}, 2e-2),
    Case("Lion", "Lion", 4.05, _CAME),
    Case("Lion8bit", "Lion", 1.05, {**_CAME, **_SMALL_BLOCKS}, 8e-2),
    Case("CAdamW", "CAdamW", 2.05, _CAME, 2e-2),
    Case("DoWG", "DoWG", 4.05, _DOWG),
    Case("DoWG8bit", "DoWG", 1.05, {**_DOWG, **_SMALL_BLOCKS}, 2e-2),
    Case("LARS", "LARS", 4.05, {**_LARS, "momentum": 0}),
    Case("LARS8bit", "LARS", 1.05, {**_LARS, "min_8bit_size": 64}, 2e-2),
    Case("LARS32bit", "LARS", 4.05, {**_LARS, "dampening": 0.2}),
    Case("PytorchLARS", "LARS", 4.05, {**_LARS, "nesterov": True}),
]
# The classes that the recorded files of the first release hold.
RELEASED = [case for case in CASES if not case.name.startswith(("Cautious", "AdamW"))]
# For costly tests. The others differ from LARS32bit only in their arguments and defaults.
DISTINCT = [case for case in CASES if case.name not in ("LARS", "PytorchLARS")]
BY_NAME = {case.name: case for case in CASES}


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"

    @property
    def interpreted(self):
        return self == Backend("triton")


_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or importlib.util.find_spec("triton") is None,
    reason="needs Triton's interpreter",
)
REFERENCE, CPU = Backend("reference"), Backend("cpu")
TRITON = [
    pytest.param(Backend("triton"), id="triton", marks=_interpreter),
    pytest.param(Backend("triton", "cuda"), id="cuda", marks=pytest.mark.gpu),
]
FUSED = [pytest.param(CPU, id="cpu"), *TRITON]
BACKENDS = [
    pytest.param(REFERENCE, id="reference"),
    pytest.param(Backend("reference", "cuda"), id="cuda-reference", marks=pytest.mark.gpu),
    *FUSED,
]
WITHOUT_TRITON = [BACKENDS[0], FUSED[0]]

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_distinct_case = pytest.mark.parametrize("case", DISTINCT, ids=lambda case: case.name)
every_fused_backend = pytest.mark.parametrize("backend", FUSED)
every_backend = pytest.mark.parametrize("backend", BACKENDS)

# Each variant of a kernel takes seconds to compile, so all tests share these samples of case and dtype.
# Numba's has every kernel and state format in fp32, and every algorithm in half precision.
COMPILED = {
    FP32: list(BY_NAME),
    BF16: ["CautiousCAME", "CautiousCAME-4bit", "CautiousMuon", "AdamW8bit", "Lion", "DoWG8bit", "LARS"],
    FP16: ["CAME8BitWrapper", "AdamW", "Lion", "LARS"],
}
# The part of it that `make test` compiles. The rest is slow.
QUICK = {
    FP32: ["CAMEWrapper", "CAME8BitWrapper", "CAME", "CautiousCAME", "AdamW", "Lion"],
    BF16: ["Lion"],
    FP16: [],
}
# The simulated card's has every kernel, state format and dtype.
SIMULATED = {
    FP32: ["CAMEWrapper", "CautiousCAME", "CautiousMuon", "AdamW", "Lion", "CAdamW", "DoWG", "LARS32bit"],
    BF16: ["CautiousCAME-4bit", "AdamW8bit", "Lion8bit", "LARS"],
    FP16: ["CAME8BitWrapper", "LARS"],
}
# For tests of what all classes share: one with hand-written kernels, and one whose kernels are generated.
REPRESENTATIVE = ["CautiousCAME", "Lion"]
# One for each algorithm, with the most compact state.
ONE_OF_EACH = ["CautiousCAME", "CautiousMuon", "AdamW8bit", "Lion8bit", "CAdamW", "DoWG8bit", "LARS8bit"]


def quickest(case, dtype=FP32):
    """The CPU's kernels if `make test` compiles them anyway, and otherwise the reference."""
    return CPU if case.name in QUICK[dtype] else REFERENCE


def sampled(
    arguments="",
    rows=((),),
    backends=BACKENDS,
    *,
    name=None,
    dtype=FP32,
    interpreted=REPRESENTATIVE,
    simulated=BY_NAME,
    slow=False,
):
    """Parametrize a test by these arguments and ``backend``, keeping to the samples above.

    The reference runs every row, and so does a real card. The interpreter, which pays for every step, runs
    only the cases named in ``interpreted``. A test whose shapes or settings need variants of their own names
    fewer in ``simulated``, or says that its kernels are ``slow``. ``name`` and ``dtype`` stand in where a
    row has no such argument and no ``case``.
    """
    arguments, params = arguments.replace(",", " ").split(), []
    for row in rows:
        row = row if isinstance(row, tuple) else (row,)
        given = dict(name=name, dtype=dtype) | dict(zip(arguments, row, strict=True))
        case, row_dtype = given["case"].name if "case" in given else given["name"], given["dtype"]
        for each in backends:
            (backend,), marks = each.values, list(each.marks)
            is_compiled = case in COMPILED[row_dtype]
            if backend.device == "cuda":
                on_the_card = case in simulated and case in SIMULATED[row_dtype]
                if not (is_compiled if backend.name == "reference" else on_the_card):
                    marks.append(pytest.mark.exhaustive)
            elif backend != REFERENCE:
                if not is_compiled or (backend.interpreted and case not in interpreted):
                    continue
                if slow or case not in QUICK[row_dtype]:
                    marks.append(pytest.mark.slow)
            labels = [value.name if isinstance(value, Case) else str(value) for value in row]
            params.append(pytest.param(*row, backend, id="-".join([*labels, each.id]), marks=marks))
    return pytest.mark.parametrize([*arguments, "backend"], params)


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weights(shapes, dtype=torch.float32, device="cpu"):
    return [noise(shape, i).to(device, dtype).requires_grad_() for i, shape in enumerate(shapes)]


def gradient(shape, index, step):
    """Half of it is the same in every step, so that momentum matters."""
    return 0.3 * (noise(shape, 100 + index) + noise(shape, 1000 * (step + 1) + index))


class Run:
    """Weights and their optimizer, stepped on gradients that depend on the step's number alone."""

    def __init__(self, case, backend, shapes=((9, 40),), dtype=torch.float32, params=None, **settings):
        self.params = weights(shapes, dtype, backend.device) if params is None else params
        self.start = self.snapshot()
        self.optimizer = case.cls(self.params, **{**case.settings, "backend": backend.name, **settings})

    def set_gradients(self, step):
        for index, param in enumerate(self.params):
            param.grad = torch.empty_like(param).copy_(gradient(param.shape, index, step))

    def steps(self, count, first=0):
        for step in range(first, first + count):
            self.set_gradients(step)
            self.optimizer.step()
        return self

    def snapshot(self):
        return [param.detach().cpu().clone() for param in self.params]

    def set_weights(self, values):
        with torch.no_grad():
            for param, value in zip(self.params, values, strict=True):
                param.copy_(value)

    def state_tensors(self):
        state = self.optimizer.state_dict()["state"]
        return {(i, k): v.cpu().clone() for i, s in state.items() for k, v in s.items() if torch.is_tensor(v)}


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_moved_alike(actual, expected, start, tolerance=1e-3):
    """Per tensor, the error as a share of the expected movement."""
    for index, tensors in enumerate(zip(actual, expected, start, strict=True)):
        ours, theirs, origin = (tensor.detach().cpu().double() for tensor in tensors)
        error, movement = (ours - theirs).norm(), (theirs - origin).norm()
        assert error <= tolerance * movement, f"tensor {index}: off by {error:.3g} in {movement:.3g}"


def assert_same_bits(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        as_bytes = [t.detach().cpu().flatten().contiguous().view(torch.uint8) for t in (ours, theirs)]
        assert torch.equal(*as_bytes)
