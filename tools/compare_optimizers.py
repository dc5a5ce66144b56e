"""Train the digits Sana model with every optimizer, and compare where they end.

Each optimizer gets the best lr of a small grid on the first seed, then runs on the others. With CAME, the
comparison goes on to bf16 weights and to larger batches. Finished runs are kept in the work dir, so that
the same command continues after an interruption.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
import io
import json
import math
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator
from tqdm import tqdm

from mmopt_plugin.mm.config_file import read_config
from mmopt_plugin.training.batches import Progress, UpdateBatches
from mmopt_plugin.training.checkpoints import list_checkpoints, read_checkpoint
from mmopt_plugin.training.cli import shipped_configs
from mmopt_plugin.training.config import TrainConfig, parse_config
from mmopt_plugin.training.digits import Digits
from mmopt_plugin.training.files import atomic_write
from mmopt_plugin.training.hooks import Diverged
from mmopt_plugin.training.pictures import running_mean
from mmopt_plugin.training.run import train
from mmopt_plugin.training.update import DiffusionModel

BATCH_SIZE = 16
EVALUATION_SEED = 1000
YARDSTICK = "CAMEWrapper"
# name: the config under configs/digits/, and the middle of the grid
OPTIMIZERS = {
    "AdamW": ("sana_adamw", 1e-2),
    "CAMEWrapper": ("sana_came", 1e-3),
    "CAME8BitWrapper": ("sana_came8bit", 1e-3),
    "CAME": ("sana_came_trailing", 1e-3),
    "Lion": ("sana_lion", 3e-3),
    "Lion8bit": ("sana_lion8bit", 3e-3),
    "CAdamW": ("sana_cadamw", 1e-3),
    "DoWG": ("sana_dowg", 1.0),
    "DoWG8bit": ("sana_dowg8bit", 1.0),
    "LARS": ("sana_lars", 1.0),
    "LARS8bit": ("sana_lars8bit", 1.0),
    "LARS32bit": ("sana_lars32bit", 1.0),
    "PytorchLARS": ("sana_pytorch_lars", 1.0),
}
GRID_RATIO = 3
GRID_EXTENSIONS = 2


@dataclasses.dataclass(frozen=True)
class Setting:
    """A run but for its seed. ``steps`` counts batches of ``BATCH_SIZE``: all see the same samples."""

    optimizer: str
    lr: float
    steps: int
    weight_dtype: str = "fp32"
    stochastic_rounding: bool = True
    batch_factor: int = 1
    rule: str | None = None

    def config(self, seed: int) -> TrainConfig:
        steps = self.steps // self.batch_factor
        overrides = {
            "optimizer.lr": self.lr,
            "auto_lr": self.rule and dict(rule=self.rule, base_batch_size=BATCH_SIZE),
            "train_batch_size": BATCH_SIZE * self.batch_factor,
            "max_steps": steps,
            "lr_schedule": "cosine",
            "lr_schedule_args.num_warmup_steps": steps // 10,
            "weight_dtype": self.weight_dtype,
            "ema_rate": None,
            "save_model_steps": None,
            "seed": seed,
            "work_dir": "unused",
        }
        if not self.stochastic_rounding:
            overrides["optimizer.stochastic_rounding"] = False
        return parse_config(
            read_config(shipped_configs() / f"digits/{OPTIMIZERS[self.optimizer][0]}.py", overrides)
        )


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A diverged run has an infinite loss and no curve."""

    loss: float = math.inf
    sample_accuracy: float = 0.0
    bytes_per_parameter: float = math.nan
    curve: Sequence[float] = ()


Groups = Mapping[str, list[Outcome]]  # by label, one outcome for each seed


def run(config: TrainConfig, result_file: Path) -> None:
    torch.set_num_threads(1)
    log = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        try:
            train(dataclasses.replace(config, work_dir=folder), Path("comparison.py"))
        except Diverged:
            outcome = Outcome()
        else:
            summary = json.loads(Path(folder, "summary.json").read_text())
            outcome = Outcome(
                evaluate(config, Path(folder, "transformer")),
                summary["sample_accuracy"],
                summary["state_bytes"] / summary["parameters"],
                read_checkpoint(list_checkpoints(Path(folder))[-1])["losses"].tolist(),
            )
    with atomic_write(result_file) as file:
        file.write(json.dumps(dataclasses.asdict(outcome)).encode())


@torch.no_grad()
def evaluate(config: TrainConfig, transformer_dir: Path) -> float:
    """The fp32 loss over all digits, on the same fresh noise for every run."""
    task = Digits(config)
    examples = task.examples()
    config = dataclasses.replace(config, seed=EVALUATION_SEED, train_batch_size=len(examples))
    (batch,) = UpdateBatches(examples, config, Progress())[0]
    transformer = diffusers.SanaTransformer2DModel.from_pretrained(transformer_dir).float()
    return DiffusionModel(transformer, task.objective())(batch).item()


@dataclasses.dataclass
class Experiments:
    pool: ProcessPoolExecutor
    folder: Path

    def outcomes(self, stage: str, settings: Mapping[Any, Setting], seeds: int) -> dict[Any, list[Outcome]]:
        configs = {
            label: [setting.config(seed) for seed in range(seeds)] for label, setting in settings.items()
        }
        by_file = {self._file(config): config for group in configs.values() for config in group}
        futures = [
            self.pool.submit(run, config, file) for file, config in by_file.items() if not file.exists()
        ]
        for future in tqdm(futures, desc=stage, unit="run", disable=not futures):
            future.result()
        return {
            label: [Outcome(**json.loads(self._file(config).read_text())) for config in group]
            for label, group in configs.items()
        }

    def _file(self, config: TrainConfig) -> Path:
        return self.folder / f"{hashlib.sha256(repr(config).encode()).hexdigest()[:16]}.json"


def mean_loss(outcomes: Iterable[Outcome]) -> float:
    return statistics.fmean(outcome.loss for outcome in outcomes)


def table(title: str, groups: Groups, yardstick: list[Outcome]) -> str:
    """Markdown. The last column places each mean against the range of the yardstick's seeds."""
    lowest, highest = min(run.loss for run in yardstick), max(run.loss for run in yardstick)
    lines = [
        f"## {title}\n",
        f"| | loss | over seeds | sample accuracy | state, B per parameter | against {YARDSTICK}'s seeds |",
        "|---|---|---|---|---|---|",
    ]
    for label, outcomes in groups.items():
        losses, mean = [outcome.loss for outcome in outcomes], mean_loss(outcomes)
        if diverged := losses.count(math.inf):
            lines.append(f"| {label} | diverged on {diverged} of {len(losses)} seeds | | | | worse |")
            continue
        accuracy = statistics.fmean(outcome.sample_accuracy for outcome in outcomes)
        verdict = "better" if mean < lowest else "worse" if mean > highest else "within"
        lines.append(
            f"| {label} | {mean:.4f} | {min(losses):.4f} to {max(losses):.4f} | {accuracy:.2f} "
            f"| {outcomes[0].bytes_per_parameter:.2f} | {verdict} |"
        )
    return "\n".join(lines) + "\n"


def grid_table(grids: Mapping[str, Mapping[float, float]]) -> str:
    lines = ["## The lr grid, on the first seed\n", "| | lr: loss | best lr |", "|---|---|---|"]
    for name, losses in grids.items():
        edge = " (at the grid's edge)" if best_lr(losses) in (min(losses), max(losses)) else ""
        cells = ", ".join(f"{lr:g}: {loss:.4f}" for lr, loss in losses.items())
        lines.append(f"| {name} | {cells} | {best_lr(losses):g}{edge} |")
    return "\n".join(lines) + "\n"


def draw_curves(axes: Any, groups: Groups) -> None:
    for index, (label, outcomes) in enumerate(groups.items()):
        if curves := [outcome.curve for outcome in outcomes if outcome.curve]:
            mean = np.mean(curves, axis=0).tolist()
            smooth = running_mean(mean, max(len(mean) // 12, 1))
            axes.plot(range(1, len(mean) + 1), smooth, label=label, **_style(index))
    axes.set(xlabel="optimizer update", ylabel="training loss (running mean, over seeds)", yscale="log")
    axes.yaxis.set_major_locator(MultipleLocator(0.1))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.1f}")
    axes.legend(fontsize=8, ncols=2)


def draw_state_sizes(axes: Any, groups: Groups) -> None:
    for index, (label, outcomes) in enumerate(groups.items()):
        if math.isfinite(mean := mean_loss(outcomes)):
            size, marker = outcomes[0].bytes_per_parameter, "os^D"[index % 4]
            style = dict(color=_style(index)["color"], marker=marker, linestyle="", fillstyle="none")
            axes.errorbar(size, mean, _spread(outcomes), capsize=3, label=label, **style)
    axes.set(xlabel="optimizer state, bytes per parameter", ylabel="final loss (bars: range of seeds)")
    axes.set_xlim(left=0)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def draw_final_losses(axes: Any, groups: Groups) -> None:
    for row, outcomes in enumerate(groups.values()):
        if math.isfinite(mean := mean_loss(outcomes)):
            axes.errorbar(mean, row, xerr=_spread(outcomes), fmt="o", color="C0", capsize=3)
        else:
            axes.text(0.98, row, "diverged", ha="right", va="center", transform=axes.get_yaxis_transform())
    axes.set(yticks=range(len(groups)), yticklabels=list(groups), ylim=(len(groups) - 0.5, -0.5))
    axes.set_xlabel("final loss (bars: range of seeds)")


def _style(index: int) -> dict[str, str]:
    return dict(color=f"C{index % 10}", linestyle="-" if index < 10 else "--")


def _spread(outcomes: list[Outcome]) -> list[list[float]]:
    losses, mean = [outcome.loss for outcome in outcomes], mean_loss(outcomes)
    return [[max(mean - min(losses), 0)], [max(max(losses) - mean, 0)]]


def search_lrs(experiments: Experiments, names: list[str], steps: int) -> dict[str, dict[float, float]]:
    """Each optimizer's loss by lr on the first seed. A grid whose best is at an edge grows that way."""
    lrs = {name: {_rounded(OPTIMIZERS[name][1] * GRID_RATIO**k) for k in (-1, 0, 1)} for name in names}
    for _ in range(1 + GRID_EXTENSIONS):
        settings = {(name, lr): Setting(name, lr, steps) for name in names for lr in lrs[name]}
        outcomes = experiments.outcomes("lr grid", settings, seeds=1)
        grids = {name: {lr: mean_loss(outcomes[name, lr]) for lr in sorted(lrs[name])} for name in names}
        for name, losses in grids.items():
            lrs[name] |= {_rounded(best_lr(losses) * GRID_RATIO**k) for k in (-1, 1)}
    return grids


def best_lr(losses: Mapping[float, float]) -> float:
    return min(losses, key=losses.__getitem__)


def _rounded(lr: float) -> float:
    """To 1 or 3 times a power of ten."""
    return float(f"{10 ** (round(2 * math.log10(lr)) / 2):.0e}")


def compare(experiments: Experiments, names: list[str], steps: int, seeds: int, work_dir: Path) -> str:
    grids = search_lrs(experiments, names, steps)
    best = {name: Setting(name, best_lr(losses), steps) for name, losses in grids.items()}
    optimizers = experiments.outcomes("other seeds", best, seeds)

    came = best[YARDSTICK]
    settings = {
        "fp32": came,
        "bf16": dataclasses.replace(came, weight_dtype="bf16"),
        "bf16, rounded to nearest": dataclasses.replace(came, weight_dtype="bf16", stochastic_rounding=False),
    }
    precisions = experiments.outcomes("bf16 weights", settings, seeds)
    settings = {f"batch {BATCH_SIZE}": came} | {
        f"{factor}x batch ({steps // factor} updates), {rule or 'no'} scaling": dataclasses.replace(
            came, batch_factor=factor, rule=rule
        )
        for factor in (4, 16)
        for rule in (None, "sqrt", "linear")
    }
    batches = experiments.outcomes("larger batches", settings, seeds)

    for file_name, draw, groups in (
        ("loss_curves.png", draw_curves, optimizers),
        ("loss_against_state.png", draw_state_sizes, optimizers),
        ("half_precision.png", draw_final_losses, precisions),
        ("batch_scaling.png", draw_final_losses, batches),
    ):
        figure = Figure(
            figsize=(8, 4.5 if groups is optimizers else 1 + 0.4 * len(groups)), layout="constrained"
        )
        axes = figure.subplots()
        axes.grid(alpha=0.3, which="both")
        draw(axes, groups)
        figure.savefig(work_dir / file_name, dpi=120)
    return "\n".join(
        [
            f"A small Sana transformer on 8×8 digits: {steps} updates of batch {BATCH_SIZE}, a cosine "
            f"schedule, {seeds} seed(s). The loss is the trained model's, on one set of fresh noise.\n",
            table("Each optimizer at its best lr", optimizers, optimizers[YARDSTICK]),
            table(f"{YARDSTICK} by the weights' dtype", precisions, optimizers[YARDSTICK]),
            table(f"{YARDSTICK} on the same samples in larger batches", batches, optimizers[YARDSTICK]),
            grid_table(grids),
        ]
    )


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/compare_optimizers"))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS, metavar="NAME")
    parser.add_argument("--steps", type=int, default=480, help="updates per run; a multiple of 16")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=cores, help="single-threaded processes")
    args = parser.parse_args()
    if args.steps < 16 or args.steps % 16 or min(args.seeds, args.workers) < 1:
        parser.error("--steps must be a positive multiple of 16, and --seeds and --workers at least 1")
    names = [name for name in OPTIMIZERS if name in args.optimizers or name == YARDSTICK]

    (args.work_dir / "runs").mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers
    pool = ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"))
    try:
        report = compare(
            Experiments(pool, args.work_dir / "runs"), names, args.steps, args.seeds, args.work_dir
        )
    finally:
        pool.shutdown(cancel_futures=True)
    (args.work_dir / "results.md").write_text(report, encoding="utf-8")
    print(f"{report}\nThe plots and these tables are in {args.work_dir}.")


if __name__ == "__main__":
    main()
