"""Compile variants of the Triton kernels for NVIDIA and AMD, without a GPU, and inspect the generated code.

Fails if a kernel spills registers, needs more than 128 of them on sm_90, uses an atomic, or leaves the loads
of an aligned pass unvectorised.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

os.environ["TRITON_INTERPRET"] = "0"  # read when Triton is imported
# Triton 3.4 links for AMD with a program that comes with ROCm. The assembly is read before that step.
os.environ.setdefault("TRITON_HIP_LLD_PATH", shutil.which("ld.lld") or "/bin/true")

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmopt_plugin.backends import newton_schulz
from mmopt_plugin.backends.triton import batch
from mmopt_plugin.backends.triton.tiling import MOST_REGISTERS
from mmopt_plugin.engine import engine
from mmopt_plugin.optimizers import OPTIMIZERS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("aligned", "unaligned", "channels_last")
PASS = re.compile("_(measure|update|descend)")
# Lengths of a row, and of a block, that bring out each shape of chunk. The usual one comes first.
ROWS = (2048, 4, 16, 64)
CODED_ROWS = (*ROWS, 4096)
TWO_CODED_ROWS = (256, 4, 16, 64, 4096)
MUON_ROWS = (2048, 8, 16, 64)  # a thinner matrix takes AdamW
FLAT = (2048,)
VECTOR = (None,)
CODED = {"min_8bit_size": 0}
# One optimizer for each pair of kernel and state format.
CASES: dict[str, tuple[str, dict[str, Any], tuple[int | None, ...]]] = {
    "came": ("CAMEWrapper", {}, ROWS),
    "came-8bit": ("CAME8BitWrapper", CODED, CODED_ROWS),
    "came-unfactored": ("CAMEWrapper", {}, VECTOR),
    "cautious-came": ("CautiousCAME", {"optim_bits": 32}, ROWS),
    "cautious-came-8bit": ("CautiousCAME", CODED, CODED_ROWS),
    "cautious-came-4bit": ("CautiousCAME", {**CODED, "optim_bits": 4}, (128, 4, 16)),
    "cautious-came-unfactored": ("CautiousCAME", {}, VECTOR),
    "muon": ("CautiousMuon", {"optim_bits": 32}, MUON_ROWS),
    "muon-8bit": ("CautiousMuon", CODED, (*MUON_ROWS, 4096)),
    "adamw": ("AdamW", {}, FLAT),
    "adamw-8bit": ("AdamW8bit", CODED, TWO_CODED_ROWS),
    "cautious-adamw": ("AdamW", {"cautious": True}, FLAT),
    "cautious-adamw-8bit": ("AdamW8bit", {**CODED, "cautious": True}, TWO_CODED_ROWS),
    "lion": ("Lion", {}, FLAT),
    "lion-8bit": ("Lion8bit", CODED, CODED_ROWS),
    "cadamw": ("CAdamW", {}, CODED_ROWS),
    "dowg": ("DoWG", {}, FLAT),
    "dowg-8bit": ("DoWG8bit", CODED, CODED_ROWS),
    "lars": ("LARS32bit", {"momentum": 0.9}, FLAT),
    "lars-8bit": ("LARS8bit", {**CODED, "momentum": 0.9}, ROWS),  # its blocks are never longer
    "lars-stateless": ("LARS32bit", {}, FLAT),
}
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Variant(NamedTuple):
    case: str
    columns: int | None
    dtype: str
    layout: str
    target: str

    def __str__(self) -> str:
        shape = f"{self.columns} columns" if self.columns else "vector"
        return f"{self.case}, {shape}, {self.dtype}, {self.layout}, {self.target}"


class TargetOnlyDriver:
    """Tells Triton which GPU to compile for. Nothing is launched."""

    def __init__(self, target: str) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self._target]

    def get_current_device(self) -> int:
        return list(TARGETS).index(self._target)  # Triton keeps its kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_step(variant: Variant) -> list[tuple[str, Any]]:
    """Compile what a real step launches, from the arguments that it really passes."""
    name, settings, _ = CASES[variant.case]
    accepted = inspect.signature(OPTIMIZERS[name]).parameters
    if "block_size" in accepted and variant.columns:
        settings = {**settings, "block_size": variant.columns}
    size = (variant.columns or 64) - (variant.layout == "unaligned")
    param = torch.zeros((5, size) if variant.columns else (size,), dtype=DTYPES[variant.dtype])
    if variant.layout == "channels_last":
        param = param.new_zeros(5, size // 2, 2, 1).to(memory_format=torch.channels_last)
        if "factoring" in accepted:
            settings = {**settings, "factoring": "rows" if variant.columns else "matrix"}
    param.grad = torch.zeros_like(param)
    kernels = []

    def compile_only(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        label = options["FUNCTION"].__name__ if "FUNCTION" in options else kernel.__name__
        kernels.append((label, kernel.warmup(*args, grid=grid, **options)))

    triton.runtime.driver.set_active(TargetOnlyDriver(variant.target))
    batch.launch, batch.runs_on = compile_only, lambda device: True
    newton_schulz.product_dtype = functools.cache(lambda device: torch.float16)  # as on all three targets
    engine.kernel_failure = lambda algorithm, info, group: None  # that check must launch
    OPTIMIZERS[name]([param], lr=0.1, backend="triton", **settings).step()  # type: ignore[call-arg]
    return kernels


@functools.cache  # variants share kernels
def resources(kernel: Any) -> tuple[int, int]:
    """Return a thread's registers, and how many bytes it spills."""
    if "amdgcn" in kernel.asm:
        fields = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size): +(\d+)", kernel.asm["amdgcn"]))
        return int(fields["vgpr_count"]), int(fields["private_segment_fixed_size"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    fields = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage))
    return int(fields["REG"]), int(fields["STACK"]) + int(fields["LOCAL"])


def narrow_accesses(ttgir: str, is_4bit: bool) -> Iterator[str]:
    """Yield the loads and stores of whole chunks that give a thread fewer than four adjacent elements."""
    widths = dict(re.findall(r"(#blocked\d*) = #ttg.blocked<\{sizePerThread = \[\d+, (\d+)\]", ttgir))
    accesses = re.findall(r"tt\.(load|store) .*: tensor<\d+x(\d+)x!tt\.ptr<(\w+)>, (#blocked\d*)>", ttgir)
    chunk_width = max((int(columns) for _, columns, _, _ in accesses), default=0)
    for kind, columns, dtype, layout in accesses:
        elements = int(widths[layout]) * (
            chunk_width // int(columns) if is_4bit else 1
        )  # a word holds four codes
        if elements < 4:
            yield f"{kind} of {dtype}"


def faults_of(label: str, kernel: Any, variant: Variant) -> Iterator[str]:
    code, (registers, spilled) = kernel.asm.get("ptx") or kernel.asm["amdgcn"], resources(kernel)
    if spilled:
        yield f"spills {spilled} bytes"
    if variant.target == "sm_90" and registers > MOST_REGISTERS:
        yield f"needs {registers} registers"
    if re.search(r"\b(atom|red)\.|_atomic_", code):
        yield "uses an atomic"
    if variant.layout == "aligned" and PASS.match(label):
        is_4bit = variant.case.endswith("4bit")
        yield from (f"has a narrow {access}" for access in narrow_accesses(kernel.asm["ttgir"], is_4bit))
        wide = (
            r"ld\.global\.v4\.b32|load_dwordx4"
            if variant.dtype == "fp32"
            else r"ld\.global\.v2\.b32|load_dwordx2"
        )
        if not re.search(wide, code):
            yield "has no vector load"
        # A thread's four 4-bit codes are half a word.
        narrow = r"ld\.global\.b8\b|load_[us]byte" + r"|ld\.global\.b16\b|load_[us]short" * (not is_4bit)
        if re.search(narrow, code):
            yield "loads single bytes or halves"


def check(variant: Variant) -> list[str]:
    kernels = compile_step(variant)
    registers = " ".join(str(resources(kernel)[0]) for label, kernel in kernels if PASS.match(label))
    print(f"{variant}: {len(kernels)} kernels; registers of the passes: {registers}", flush=True)
    return [f"{variant}: {label} {fault}" for label, k in kernels for fault in faults_of(label, k, variant)]


def pairwise_sample(variants: list[Variant], versions: list[str]) -> list[tuple[Variant, str]]:
    """Choose few variants, each with a version of Triton, in which any two possible values meet.

    The values are those of the case, the row's length, the dtype, the layout, the target and the version.
    """
    pairs = {
        (variant, version): set(itertools.combinations(enumerate(map(str, (*variant, version))), 2))
        for variant, version in itertools.product(variants, versions)
    }
    missing, sample = set().union(*pairs.values()), []
    while missing:
        sample.append(max(pairs, key=lambda candidate: len(pairs[candidate] & missing)))
        missing -= pairs[sample[-1]]
    return sample


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--sample",
        nargs="+",
        metavar="VERSION",
        help="compile only this Triton's share of a pairwise sample, which these versions divide among them",
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    variants = [
        Variant(case, *others)
        for case in args.cases
        for others in itertools.product(CASES[case][2], args.dtypes, args.layouts, args.targets)
    ]
    if args.sample:
        if triton.__version__ not in args.sample:
            parser.error(f"--sample does not list this Triton, which is {triton.__version__}")
        sample = pairwise_sample(variants, args.sample)
        variants = [variant for variant, version in sample if version == triton.__version__]
    with ProcessPoolExecutor(args.jobs) as pool:
        faults = [fault for found in pool.map(check, variants) for fault in found]
    print(*faults, f"Triton {triton.__version__}: {len(variants)} variants, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
