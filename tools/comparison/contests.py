"""Who trains what, and for how long."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

from tools.comparison.entrants import ADAMWS, ENTRANTS
from tools.comparison.pretrained import DigitClassification, FineTuning, MaskedWords
from tools.comparison.runs import BATCH_SIZE, Outcome, Run, RunFolder
from tools.comparison.tasks import PIXART, SANA, SceneDiffusion, SourceCode, Task
from tools.comparison.tuning import best_lr, search_length, search_lr

TUNING_SEED, REPORTED_SEEDS = 0, (1, 2)
_BERT, _VIT = "google/bert_uncased_L-2_H-128_A-2", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_LANGUAGE = ("CautiousMuon", "torch-Muon", "CautiousCAME")
_DIFFUSION = (*_LANGUAGE, "CAME8BitWrapper")
_FINE_TUNING = ("CautiousCAME", "CautiousCAME-no-step-limit", "CautiousMuon", "AdamW8bit")


@dataclasses.dataclass(frozen=True)
class Contest:
    task: Task
    steps: int
    first_lr: float  # of AdamW's search
    entrants: tuple[str, ...]  # beside AdamW
    batch_size: int = BATCH_SIZE

    @property
    def from_scratch(self) -> bool:
        return not isinstance(self.task, FineTuning)


CONTESTS = {
    "sana": Contest(SceneDiffusion(SANA), 360, 8e-3, _DIFFUSION, batch_size=48),
    "pixart": Contest(SceneDiffusion(PIXART), 720, 8e-3, _DIFFUSION, batch_size=48),
    "pixart-short": Contest(SceneDiffusion(PIXART), 360, 1.6e-2, ("CautiousMuon",), batch_size=48),
    "language": Contest(SourceCode(), 360, 2e-3, _LANGUAGE),
    "bert": Contest(MaskedWords(_BERT), 80, 5e-4, _FINE_TUNING),
    "bert-lora": Contest(MaskedWords(_BERT, lora=True), 80, 8e-3, _FINE_TUNING),
    "vit": Contest(DigitClassification(_VIT), 50, 2.5e-4, _FINE_TUNING),
    "vit-lora": Contest(DigitClassification(_VIT, lora=True), 50, 4e-3, _FINE_TUNING),
}


@dataclasses.dataclass(frozen=True)
class Result:
    """An entrant at its best lr. The lists go by reported seed."""

    best: Run
    grid: Mapping[float, float]  # the tuning seed's loss by lr
    outcomes: list[Outcome]
    lengths: list[dict[int, float]]  # from scratch, the loss by the length of the run


def hold(contest: Contest, folder: RunFolder, entrants: Iterable[str]) -> dict[str, Result]:
    """The yardstick comes first. From scratch, it is the better of two AdamWs."""

    @functools.cache
    def grid(name: str) -> dict[float, float]:
        start = contest.first_lr * ENTRANTS[name].lr_ratio
        return search_lr(lambda lr: folder[Run(name, contest.steps, lr, TUNING_SEED)].loss, start)

    def at_best_lr(name: str, seed: int, steps: int = contest.steps) -> Outcome:
        return folder[Run(name, steps, best_lr(grid(name)), seed)]

    def lengths(name: str, seed: int) -> dict[int, float]:
        if name == yardstick:
            return {contest.steps: at_best_lr(name, seed).loss}
        # Runs of one seed share their first weights and their batches, so each seed has its own target.
        target = at_best_lr(yardstick, seed).loss
        return search_length(lambda steps: at_best_lr(name, seed, steps).loss, contest.steps, target)

    yardstick = "AdamW"
    if contest.from_scratch:
        lr = best_lr(grid("AdamW"))
        yardstick = min(ADAMWS, key=lambda name: folder[Run(name, contest.steps, lr, TUNING_SEED)].loss)
    return {
        name: Result(
            Run(name, contest.steps, best_lr(grid(name))),
            grid(name),
            [at_best_lr(name, seed) for seed in REPORTED_SEEDS],
            [lengths(name, seed) for seed in REPORTED_SEEDS if contest.from_scratch],
        )
        for name in (yardstick, *entrants)
    }


def in_four_bits(folder: RunFolder, eight_bits: Run) -> dict[str, list[Outcome]]:
    """At the lr of 8 bits, on the tuning seed too."""
    return {
        name: [
            folder[dataclasses.replace(eight_bits, entrant=name, seed=seed)]
            for seed in (TUNING_SEED, *REPORTED_SEEDS)
        ]
        for name in ("CautiousCAME", "CautiousCAME-4-bits")
    }


def in_bf16(folder: RunFolder, steps: int) -> dict[str, list[Outcome]]:
    """At an lr so small that rounding to bf16 can swallow an update."""
    cases = [
        ("AdamW", "float32"),
        *((name, "bfloat16") for name in ("AdamW", "AdamW8bit", "AdamW8bit-nearest")),
    ]
    return {
        f"{name}, {dtype}": [folder[Run(name, steps, 3e-5, seed, dtype)] for seed in REPORTED_SEEDS]
        for name, dtype in cases
    }
