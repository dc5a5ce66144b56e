"""Train small models from scratch and fine-tune pretrained ones, with our optimizers and with torch's.

Each optimizer's lr, and on pictures its weight decay, is tuned on one seed, and other seeds are reported.
Finished runs are kept in the work dir, so that the same command continues after an interruption.
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
import sys
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))


from tools.comparison import tables
from tools.comparison.contests import (
    CONTESTS,
    ITERATION_TRIALS,
    hold,
    in_bf16,
    in_four_bits,
    with_each_iteration,
)
from tools.comparison.entrants import ENTRANTS
from tools.comparison.fashion import DEBIAN_FOLDER, FashionDiffusion
from tools.comparison.plots import save_curves, save_samples
from tools.comparison.runs import RunFolder
from tools.comparison.switching import compare_switches

_SWITCHING, _STEPS_BEFORE_THE_SWITCH = "take-over", 800


def compare(
    work_dir: Path, tasks: list[str], optimizers: list[str] | None, pictures: Path = DEBIAN_FOLDER
) -> str:
    sections, plotted = [], {}
    for task in tasks:
        if task == _SWITCHING:
            work_dir.mkdir(parents=True, exist_ok=True)
            sana = dataclasses.replace(CONTESTS["sana"].task, folder=pictures)  # type: ignore[type-var]
            curves = compare_switches(sana, _STEPS_BEFORE_THE_SWITCH, work_dir / "take_over.png")
            sections.append(tables.by_step(task, curves))
            continue
        contest = (CONTESTS | ITERATION_TRIALS)[task]
        data = contest.task
        data = dataclasses.replace(data, folder=pictures) if isinstance(data, FashionDiffusion) else data
        folder = RunFolder(work_dir / "runs" / task, data, contest.batch_size)
        if task in ITERATION_TRIALS:
            sections.append(
                tables.losses(f"{task}, {contest.steps} steps", with_each_iteration(folder, contest))
            )
            continue
        results = hold(contest, folder, optimizers or contest.entrants)
        sections.append(tables.ranking(f"{task}, {contest.steps} steps", results))
        if contest.is_plotted:
            plotted[task] = results
        if task == "sana" and "CautiousCAME" in results:
            sections.append(
                tables.losses(f"{task} in 4 bits", in_four_bits(folder, results["CautiousCAME"].best))
            )
        if task == "bert" and "AdamW8bit" in results:
            sections.append(tables.losses(f"{task} at a small lr", in_bf16(folder, contest.steps)))
    if plotted:
        save_curves(plotted, work_dir / "loss_curves.png")
        save_samples(plotted, work_dir / "fashion_samples.png")
    report = "\n".join(sections)
    (work_dir / "results.md").write_text(report, encoding="utf-8")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, tasks = parser.add_argument, [*CONTESTS, *ITERATION_TRIALS, _SWITCHING]
    add("--work-dir", type=Path, default=Path("work_dirs/compare_optimizers"))
    add("--tasks", nargs="+", choices=tasks, default=tasks, metavar="NAME", help="of %(choices)s")
    add("--fashion-mnist", type=Path, default=DEBIAN_FOLDER, metavar="DIR", help="its four published files")
    add("--optimizers", nargs="+", choices=ENTRANTS, metavar="NAME", help="of %(choices)s; AdamW always runs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    # Every run would log its optimizer's table of weights, and the layers of BERT that go unused.
    logging.getLogger("mmopt_plugin").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(compare(args.work_dir, args.tasks, args.optimizers, args.fashion_mnist.expanduser()))
    print(f"These tables and any plot are in {args.work_dir}.")


if __name__ == "__main__":
    main()
