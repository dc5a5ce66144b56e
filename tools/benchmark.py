"""Measure the optimizers. A time is the median ratio over rounds in which the contenders step in turn."""

from __future__ import annotations

import argparse
import logging
import sys
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from mmopt_plugin.check import timing
from mmopt_plugin.optimizers import OPTIMIZERS
from tools.benchmarks import host, launches, memory, muon, reference, sharding, speed
from tools.benchmarks.common import setting
from tools.model_shapes import MODELS

MAIN = ["CautiousCAME", "CAME8BitWrapper", "AdamW", "Lion"]
CODED = ["CautiousCAME", "CAME8BitWrapper", "AdamW8bit"]
WITHOUT_PRODUCTS = [name for name in OPTIMIZERS if "Muon" not in name]  # it has a subcommand of its own
TIMED = "set rounds threads"
# Each subcommand's function, the optimizers that it takes by default, and its other options.
COMMANDS = {
    "speed": (speed.against_adamw, WITHOUT_PRODUCTS, f"{TIMED} device models blocks no-peers"),
    "channels-last": (speed.channels_last, [*MAIN, "AdamW8bit"], f"{TIMED} device"),
    "muon": (muon.against_other_muons, None, f"{TIMED} device models blocks"),
    "muon-ddp": (muon.beside_the_model, None, "gpus blocks"),
    "scaling": (speed.scaling, MAIN, TIMED),
    "backward": (host.in_backward, MAIN, f"{TIMED} device blocks max-grad-norm"),
    "tiny": (host.tiny_tensors, MAIN, f"{TIMED} device"),
    "launches": (launches.per_step, CODED, f"{TIMED} device models blocks max-grad-norm"),
    "memory": (memory.whole_step, CODED, "set threads blocks no-peers max-grad-norm"),
    "reference": (reference.against_originals, None, "rounds threads"),
    "startup": (host.startup, MAIN, "set threads"),
    "sharding": (sharding.per_rank, list(OPTIMIZERS), "set models ranks"),
    "plan": (memory.against_the_plan, None, "case cfg cfg-options threads"),
}
OPTIONS: dict[str, dict] = {
    "set": dict(nargs="+", type=setting, default=[], metavar="KEY=VALUE", help="arguments of our optimizers"),
    "rounds": dict(type=int, default=21),
    "threads": dict(type=int, default=torch.get_num_threads()),
    "device": dict(choices=["cpu", "cuda"], default="cpu"),
    "models": dict(nargs="+", choices=MODELS),
    "blocks": dict(type=int, help="transformer blocks, or 0 for the whole model"),
    "no-peers": dict(action="store_true", help="leave out other packages' optimizers"),
    "max-grad-norm": dict(type=float, help="clip, in a plain step and in backward"),
    "ranks": dict(type=int, nargs="+", default=[8, 64, 1024]),
    "gpus": dict(type=int, nargs="+", default=[2, 4, 8], help="that share the iteration"),
    "case": dict(choices=["full", "in-backward", "lora"], default="full"),
    "cfg": dict(default="sana/sana_600m_512px_came.py", help="a Sana recipe"),
    "cfg-options": dict(nargs="+", type=setting, default=[], metavar="KEY=VALUE"),
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Without a subcommand, it runs `speed`.")
    commands = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    for name, (run, optimizers, options) in COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run, device="cpu", threads=torch.get_num_threads())
        if optimizers:
            command.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=optimizers)
        for option in options.split():
            command.add_argument(f"--{option}", **OPTIONS[option])
    is_default = not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help"))
    args = parser.parse_args(["speed", *argv] if is_default else argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    torch.set_num_threads(args.threads)
    print(timing.describe_machine(args.device))
    args.run(args)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("mmopt_plugin").setLevel(logging.ERROR)  # advice on factoring and state sizes
    main(sys.argv[1:])
