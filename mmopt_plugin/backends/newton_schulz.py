"""The Newton-Schulz iteration, with which Muon makes a matrix nearly orthogonal, in torch's products."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.state.codes import TINY

Steps = tuple[tuple[float, float, float], ...]  # each maps a singular value x to a·x + b·x³ + c·x⁵

# Keller Jordan's (a, b, c), from https://kellerjordan.github.io/posts/muon/, which torch.optim.Muon repeats.
# They trade convergence for a steep slope at 0: small singular values grow in a few steps, but end between
# about 0.7 and 1.2, not at 1.
TORCH_COEFFICIENTS = 3.4445, -4.775, 2.0315
# Ours, fitted as in Polar Express (Amsel et al. 2025, arXiv 2505.16932): each is the polynomial nearest to 1
# on the values that the one before leaves, from 2% of the largest up. Together they take all of 0.002 to 1
# into 0.6 to 1.4. Each fit reaches 5% beyond the largest value, since the polynomials rise steeply there and
# rounding may pass it. Three steps would lift too few of a wide matrix's singular values.
_STEPS: Steps = (
    (7.377, -19.2213, 12.8168),
    (3.9819, -3.0229, 0.5873),
    (3.7815, -2.8146, 0.5436),
    (2.8251, -1.9382, 0.3849),
)
# The steps at which the Gram form's runs begin. A run's product magnifies its own rounding. In bf16, only the
# last two steps are gentle enough: after the first two, a nearly rank-one matrix would diverge.
_RUN_STARTS = {torch.float32: (0,), torch.float16: (0, 2), torch.bfloat16: (0, 1, 2)}
# The least rows in a strip of a symmetric product. A GPU needs large products to stay busy.
_CPU_STRIP, _GPU_STRIP = 192, 1024
ADAMW_RMS = 0.2  # of a typical step of AdamW's, in units of its lr


def has_bf16_instructions() -> bool:
    """Tell whether the CPU has bf16 instructions. Without them, it multiplies many times faster in fp32."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch does not tell
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return bool(features.get("bf16"))  # Arm's


@functools.cache
def product_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which this device multiplies matrices fastest. ``meta`` stands for a current GPU.

    A GPU is as fast in fp16 as in bf16, and a normalised matrix needs the digits more than the range.
    """
    if device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device)[0] >= 7 else torch.float32
    if device.type == "meta":
        return torch.float16
    return torch.bfloat16 if device.type == "cpu" and has_bf16_instructions() else torch.float32


class NewtonSchulz(NamedTuple):
    """The ``MatrixFunction`` that orthogonalises a matrix: by our four steps, or by so many of torch's.

    With the Gram matrix ``R = X·Xᵀ`` of the short side, a step is ``Z = a + b·R + c·R²`` and ``X ← Z·X``. An
    oblong matrix takes several steps on ``R ← Z·R·Z`` alone, and then their product at once: the Gram form,
    from https://github.com/Dao-AILab/gram-newton-schulz. Each such *run* starts from a fresh ``R``.
    """

    torch_steps: int = 0

    def work_dtype(self, weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Choose the matrices' dtype. They are not normalised yet, so fp16 has too little range."""
        if weight_dtype == torch.float64:
            return weight_dtype
        return torch.float32 if product_dtype(device) == torch.float32 else torch.bfloat16

    def operations(self, rows: int, columns: int, device: torch.device) -> int:
        short, long = sorted((rows, columns))
        computed = sum((end - start) * end for start, end in _strips(short, device))
        runs = self._runs(rows, columns, device)
        return 2 * sum(computed * (long + (4 * len(run) - 3) * short) + short**2 * long for run in runs)

    def temporaries(self, rows: int, columns: int) -> int:
        return rows * columns + (5 if _is_oblong(rows, columns) else 2) * min(rows, columns) ** 2

    def apply_(self, stack: Tensor) -> None:
        """Replace each matrix of a stack by its direction, at the size of a step of AdamW's.

        Every product is given its ``out``, which keeps a caller's autocast out.
        """
        _, rows, columns = stack.shape
        # The steps diverge if the norm is too small, so allow for the squares that underflow. 0 stays 0.
        # All stays in the stack's dtype: torch sums in fp32 anyway, and a CPU would widen the whole stack.
        stack.div_(_norms(stack).square_().add_(rows * columns * TINY).sqrt_())
        x = stack if stack.dtype == torch.float64 else stack.to(product_dtype(stack.device))
        spare = torch.empty_like(x) if x is stack else stack.view(x.dtype)
        runs = self._runs(rows, columns, stack.device)
        for number, run in enumerate(runs):
            gram = _symmetric(x, x.mT) if rows <= columns else _symmetric(x.mT, x)
            if number or self.torch_steps:
                factor = _product_of_steps(gram, run)
            else:
                # The root of ‖R‖ bounds the singular values more tightly than ‖X‖, so the small ones start
                # higher. Only a matrix of zeros is below this floor.
                norms = _norms(gram).clamp_min_(min(rows, columns) ** -0.5)
                factor = _product_of_steps(gram.div_(norms), run).div_(norms.sqrt_())
            if number == len(runs) - 1:
                factor.mul_(ADAMW_RMS * math.sqrt(max(rows, columns)))
            x, spare = torch.bmm(*((factor, x) if rows <= columns else (x, factor)), out=spare), x
            del gram, factor
        if x is not stack:
            stack.copy_(x)

    def _runs(self, rows: int, columns: int, device: torch.device) -> list[Steps]:
        if self.torch_steps:
            return [(TORCH_COEFFICIENTS,)] * self.torch_steps
        dtype = product_dtype(device)
        is_coarse = dtype == torch.bfloat16 and min(rows, columns) < _CPU_STRIP  # few roundings to cancel out
        starts = _RUN_STARTS[dtype] if _is_oblong(rows, columns) and not is_coarse else range(len(_STEPS))
        return [_STEPS[start:end] for start, end in itertools.pairwise([*starts, len(_STEPS)])]


def _is_oblong(rows: int, columns: int) -> bool:
    """Tell whether the Gram form saves more on the long side than it adds on the short one."""
    return max(rows, columns) > 1.5 * min(rows, columns)


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack.flatten(1), dim=1, out=stack.new_empty(len(stack))).view(-1, 1, 1)


def _product_of_steps(gram: Tensor, steps: Steps) -> Tensor:
    """Return what these steps multiply a matrix by, given its Gram matrix."""
    product = step = _polynomial(gram, *steps[0])
    for coefficients in steps[1:]:
        gram = _symmetric(step, gram)
        gram = _symmetric(gram, step)
        step = _polynomial(gram, *coefficients)
        product = _symmetric(product, step)
    return product


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    result = _symmetric(gram, gram, b, c)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result


def _symmetric(left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """Return ``beta·left + alpha·left·right``, which is known to be symmetric.

    Each strip of rows is computed up to the diagonal, and mirrored from there.
    """
    count, side, _ = left.shape
    result, strips = left.new_empty(count, side, side), _strips(side, left.device)
    # On a CPU, the batched products would copy every strip, where the plain ones take it in place.
    is_batched = left.device.type != "cpu" or len(strips) == 1
    multiply: Any = torch.bmm if is_batched else torch.mm
    add: Any = torch.baddbmm if is_batched else torch.addmm
    for a, b, out in [(left, right, result)] if is_batched else zip(left, right, result, strict=True):
        for start, end in strips:
            strip, factors = out[..., start:end, :end], (a[..., start:end, :], b[..., :end])
            if beta:
                add(a[..., start:end, :end], *factors, beta=beta, alpha=alpha, out=strip)
            else:
                multiply(*factors, out=strip)
            if start:
                out[..., :start, start:end] = strip[..., :start].mT
    return result


def _strips(side: int, device: torch.device) -> list[tuple[int, int]]:
    """Return each strip's first row and its end. They start on multiples of 32, as fast products need."""
    count = max(side // (_CPU_STRIP if device.type == "cpu" else _GPU_STRIP), 1)
    return list(itertools.pairwise([*(side * number // count // 32 * 32 for number in range(count)), side]))
