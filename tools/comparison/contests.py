"""Who trains what, and for how long."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

from mmopt_plugin.trainer.models.transformers import PIXART, SANA
from tools.comparison.entrants import ADAMWS, ENTRANTS
from tools.comparison.fashion import FashionDiffusion
from tools.comparison.pretrained import DigitClassification, FineTuning, MaskedWords
from tools.comparison.runs import BATCH_SIZE, Outcome, Run, RunFolder
from tools.comparison.tasks import SourceCode, Task
from tools.comparison.tuning import LENGTH_RATIO, best_of, search_decay, search_length, search_lr

TUNING_SEED, REPORTED_SEEDS = 0, (1, 2)
_BERT, _VIT = "google/bert_uncased_L-2_H-128_A-2", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_LANGUAGE = ("CautiousMuon", "torch-Muon", "CautiousCAME")
_FIRST_DECAY = 0.1  # of AdamW's search
_MUON, _BOTH = ("CautiousMuon",), ("CautiousMuon", "CautiousCAME")
_FINE_TUNING = ("CautiousCAME", "CautiousCAME-no-step-limit", "CautiousMuon", "AdamW8bit")


@dataclasses.dataclass(frozen=True)
class Contest:
    task: Task
    steps: int
    first_lr: float  # of AdamW's search
    entrants: tuple[str, ...]  # beside AdamW
    batch_size: int = BATCH_SIZE
    # The entrant that this model's users run. It is a second yardstick, and all decays are then tuned.
    recipe: str | None = None
    seeds: tuple[int, ...] = REPORTED_SEEDS
    is_plotted: bool = False

    @property
    def from_scratch(self) -> bool:
        return not isinstance(self.task, FineTuning)


CONTESTS = {
    "sana": Contest(FashionDiffusion(SANA), 400, 1.6e-2, _BOTH, 64, "Sana-CAME", is_plotted=True),
    "pixart": Contest(FashionDiffusion(PIXART), 400, 1.6e-2, _BOTH, 64, "PixArt-CAME", is_plotted=True),
    "sana-256": Contest(FashionDiffusion(SANA), 200, 1.6e-2, _MUON, 256, "Sana-CAME", seeds=(1,)),
    "pixart-256": Contest(FashionDiffusion(PIXART), 200, 1.6e-2, _MUON, 256, "PixArt-CAME", seeds=(1,)),
    "language": Contest(SourceCode(), 360, 2e-3, _LANGUAGE),
    "bert": Contest(MaskedWords(_BERT), 80, 5e-4, _FINE_TUNING),
    "bert-lora": Contest(MaskedWords(_BERT, lora=True), 80, 8e-3, _FINE_TUNING),
    "vit": Contest(DigitClassification(_VIT), 50, 2.5e-4, _FINE_TUNING),
    "vit-lora": Contest(DigitClassification(_VIT, lora=True), 50, 4e-3, _FINE_TUNING),
}


# Muon's two iterations, each at this one lr. A short one may pass on narrow models alone.
ITERATION_TRIALS = {
    "sana-width-128": Contest(FashionDiffusion(SANA), 300, 8e-3, (), 64),
    "language-width-128": Contest(SourceCode(layers=2, width=128), 300, 8e-3, ()),
    "sana-width-512": Contest(FashionDiffusion(SANA, layers=1, width=512), 150, 2e-3, (), 64),
    "language-width-512": Contest(SourceCode(layers=1, width=512), 150, 4e-3, ()),
}


@dataclasses.dataclass(frozen=True)
class Result:
    """An entrant at its best settings. The lists go by reported seed."""

    best: Run
    grid: Mapping[float, float]  # the tuning seed's loss by lr
    decays: Mapping[float, float]  # and, at the best lr, by weight decay
    outcomes: list[Outcome]
    lengths: list[dict[int, float]]  # from scratch, the loss by the length of the run
    is_yardstick: bool


def hold(contest: Contest, folder: RunFolder, entrants: Iterable[str]) -> dict[str, Result]:
    """The yardsticks come first: AdamW, from scratch the better of two, and then any recipe's optimizer."""

    def loss(name: str, lr: float, decay: float = 0.0) -> float:
        return folder[Run(name, contest.steps, lr, TUNING_SEED, decay=decay)].loss

    @functools.cache
    def tuned(name: str) -> tuple[Run, dict[float, float], dict[float, float]]:
        ratio = ENTRANTS[name].lr_ratio
        lr = best_of(grid := search_lr(functools.partial(loss, name), contest.first_lr * ratio))
        # A step shrinks the weights by lr × decay, so a small lr needs a large decay.
        decays = (
            search_decay(functools.partial(loss, name, lr), _FIRST_DECAY / ratio) if contest.recipe else {}
        )
        return Run(name, contest.steps, lr, decay=best_of(decays) if decays else 0.0), grid, decays

    def at_best(name: str, seed: int, steps: int = contest.steps) -> Outcome:
        return folder[dataclasses.replace(tuned(name)[0], seed=seed, steps=steps)]

    def lengths(name: str, seed: int) -> dict[int, float]:
        if name in yardsticks:
            shares = (1 / LENGTH_RATIO**power for power in ((2, 1, 0) if contest.is_plotted else (0,)))
            lengths = (round(contest.steps * share) for share in shares)
            return {steps: at_best(name, seed, steps).loss for steps in lengths}
        # Runs of one seed share their first weights and their batches, so each seed has its own targets.
        targets = [at_best(yardstick, seed).loss for yardstick in yardsticks]
        return search_length(lambda steps: at_best(name, seed, steps).loss, contest.steps, targets)

    adamw = "AdamW"
    if contest.from_scratch:
        adamw = min(ADAMWS, key=lambda name: loss(name, contest.first_lr))
    yardsticks = [adamw, *filter(None, [contest.recipe])]
    return {
        name: Result(
            *tuned(name),
            [at_best(name, seed) for seed in contest.seeds],
            [lengths(name, seed) for seed in contest.seeds if contest.from_scratch],
            name in yardsticks,
        )
        for name in (*yardsticks, *entrants)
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


def with_each_iteration(folder: RunFolder, trial: Contest) -> dict[str, list[Outcome]]:
    return {
        name: [
            folder[Run(name, trial.steps, trial.first_lr, seed)] for seed in (TUNING_SEED, *REPORTED_SEEDS)
        ]
        for name in ("CautiousMuon", "CautiousMuon-torch-iteration")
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
