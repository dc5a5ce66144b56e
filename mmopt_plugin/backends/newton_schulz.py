"""The Newton-Schulz iteration, with which Muon makes a matrix nearly orthogonal, in torch's products."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.state.codes import TINY

# Each step maps a singular value x to a·x + b·x³ + c·x⁵. These are Keller Jordan's (a, b, c), from
# https://kellerjordan.github.io/posts/muon/, which torch.optim.Muon has too. They trade convergence for a
# steep slope at 0: small singular values grow in a few steps, but end between about 0.5 and 1.5, not at 1.
COEFFICIENTS = 3.4445, -4.775, 2.0315
_ADAMW_RMS = 0.2  # of a typical step of AdamW's, in units of its lr


def has_bf16_instructions() -> bool:
    """Tell whether the CPU has bf16 instructions. Without them, it multiplies many times faster in fp32."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch does not tell
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return bool(features.get("bf16"))  # Arm's


@functools.cache
def product_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which this device multiplies matrices fastest."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    return torch.bfloat16 if device.type == "cpu" and has_bf16_instructions() else torch.float32


class NewtonSchulz(NamedTuple):
    """The ``MatrixFunction`` that orthogonalises a matrix in this many steps."""

    steps: int

    def work_dtype(self, weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Choose the matrices' dtype. They are not normalised yet, so fp16 has too little range."""
        if weight_dtype == torch.float64:
            return weight_dtype
        return torch.float32 if product_dtype(device) == torch.float32 else torch.bfloat16

    def operations(self, rows: int, columns: int) -> int:
        short, long = sorted((rows, columns))
        return self.steps * short * short * (4 * long + 2 * short)

    def temporaries(self, rows: int, columns: int) -> int:
        return rows * columns + 2 * min(rows, columns) ** 2

    def apply_(self, stack: Tensor) -> None:
        """Replace each matrix of a stack by its direction, at the size of a step of AdamW's.

        Every product is given its ``out``, which reuses the memory and keeps a caller's autocast out.
        """
        count, rows, columns = stack.shape
        (a, b, c), is_exact = COEFFICIENTS, stack.dtype == torch.float64
        # The steps diverge if the norm is too small, so allow for the squares that underflow. 0 stays 0.
        # All stays in the stack's dtype: torch sums in fp32 anyway, and a CPU would widen the whole stack.
        norms = torch.linalg.vector_norm(stack.flatten(1), dim=1, out=stack.new_empty(count))
        stack.div_(norms.square_().add_(rows * columns * TINY).sqrt_().view(count, 1, 1))
        x = stack if is_exact else stack.to(product_dtype(stack.device))
        spare = torch.empty_like(x)
        gram, polynomial = x.new_empty(2, count, min(rows, columns), min(rows, columns))
        for remaining in reversed(range(self.steps)):
            scale = 1.0 if remaining else _ADAMW_RMS * math.sqrt(max(rows, columns))
            torch.bmm(*((x, x.mT) if rows <= columns else (x.mT, x)), out=gram)
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
            factors = (polynomial, x) if rows <= columns else (x, polynomial)
            x, spare = torch.baddbmm(x, *factors, beta=a * scale, alpha=scale, out=spare), x
        if x is not stack:
            stack.copy_(x)
