"""What a run will keep on its device, and what to change if that is too much."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from mmopt_plugin.engine.in_backward import bucket_bytes
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.models.precision import is_made_for_fp16
from mmopt_plugin.trainer.models.transformers import Transformer, is_sana
from mmopt_plugin.trainer.runner.dry_run import as_size
from mmopt_plugin.trainer.tasks.task import Sizes

# The CUDA context, the libraries' workspaces and the allocator's gaps. An allowance, not a measurement.
RESERVE = 1_000_000_000
_8BIT_STATE, _4BIT_STATE = 1.03, 0.55  # bytes per parameter
_LORA_SHARE = 0.01  # about what rank 16 adds to these models
# Each other phase's name in the plan, and what follows if the card has no room for it.
_PHASES = {
    "pictures": ("encoding pictures", "choose a smaller image_size"),
    "captions": ("encoding captions", "the CPU does it"),
    "samples": ("drawing samples", "they are skipped"),
}


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The sizes that decide a run's memory, on each process."""

    config: TrainConfig
    world_size: int
    trained: int
    frozen: int
    largest_trained: int
    in_a_block: int  # parameters, trained or not
    state_bytes: int | None
    layers: int
    width: int
    image_tokens: int
    sizes: Sizes
    # What a block keeps for the backward pass, for each image token, in multiples of the width.
    kept: float
    kept_in_fp32: float
    temporaries: int = 0  # the bytes that Muon's iteration needs during a step

    @classmethod
    def of(
        cls,
        transformer: Transformer,
        size: Sizes,
        state_bytes: int | None,
        config: TrainConfig,
        world_size: int,
    ) -> Footprint:
        model = transformer.config
        trained = [p.numel() for p in transformer.parameters() if p.requires_grad]
        return cls(
            config,
            world_size,
            trained=sum(trained),
            frozen=sum(p.numel() for p in transformer.parameters() if not p.requires_grad),
            largest_trained=max(trained),
            in_a_block=sum(p.numel() for p in transformer.transformer_blocks[0].parameters()),
            state_bytes=state_bytes,
            layers=model.num_layers,
            width=model.num_attention_heads * model.attention_head_dim,
            image_tokens=(size.latent_side // model.patch_size) ** 2,
            sizes=size,
            kept=14 + 8 * model.mlp_ratio if is_sana(transformer) else 22,
            kept_in_fp32=4 if is_sana(transformer) else 0,
        )

    def parts(self) -> dict[str, int]:
        config = self.config
        shards = self.world_size if config.use_fsdp else 1
        frozen_size = 2 if config.weight_dtype == "bf16" else 4
        trained_size = 4 if config.lora else frozen_size
        gradients = self.trained * trained_size
        if config.step_in_backward and config.gradient_accumulation_steps == 1:
            gradients = min(gradients, bucket_bytes(gradients) + self.largest_trained * trained_size)
        sharded = {
            "weights": self.trained * trained_size + self.frozen * frozen_size,
            "gradients": gradients,
            "optimizer state": self.state_bytes or 0,
            "average": 4 * self.trained if config.ema_rate and config.ema_device != "cpu" else 0,
        }
        parts = {name: size // shards for name, size in sharded.items()}
        if config.use_fsdp:
            # The weights outside the blocks stay whole. A block is gathered while the one before it works,
            # and its whole gradient is copied to be reduced.
            outside = self.trained + self.frozen - self.layers * self.in_a_block
            parts["gathered blocks"] = (
                2 * outside + (2 if config.lora else 4) * self.in_a_block
            ) * frozen_size
        activations = self._activations()
        if self.temporaries:  # a plain step finds the room of the activations free
            parts["Muon's iteration"] = max(self.temporaries - activations * (not config.step_in_backward), 0)
        return {**parts, "activations": activations}

    def total(self) -> int:
        return sum(self.parts().values())

    def other_phases(self) -> dict[str, int]:
        """The peak of each phase in which another model works, and which may therefore exceed training's."""
        parts, config = self.parts(), self.config
        resting = parts["weights"] + parts["optimizer state"] + parts["average"]
        if self.world_size > 1 and not config.use_fsdp:
            resting += parts["gradients"]  # DDP's buckets
        peaks = {"pictures": self.sizes.vae_encoder, "captions": self.sizes.text_encoder}
        if self.sizes.vae_decoder and config.validation_prompts != []:  # the last ones have the card alone
            peaks["samples"] = self.sizes.vae_decoder + (resting if config.eval_sampling_steps else 0)
        return {name: peak for name, peak in peaks.items() if peak}

    def _activations(self) -> int:
        config = self.config
        is_autocast = config.mixed_precision != "no"
        size = 2 if is_autocast or config.weight_dtype == "bf16" else 4
        image, text = (
            config.train_batch_size * n * self.width for n in (self.image_tokens, self.sizes.text_tokens)
        )
        # A frozen layer keeps no input. Only in fp32, though, does an adapter not keep a copy of its own.
        kept = self.kept - 6 if config.lora and size == 4 else self.kept
        block = image * (kept * size + self.kept_in_fp32 * 4) + text * 3 * size
        # With checkpointing, each block keeps its input alone. The backward pass needs room for half a block.
        blocks = block + self.layers * image * size if config.grad_checkpointing else self.layers * block
        copies = 0  # that autocast makes of fp32 weights
        if is_autocast and config.weight_dtype == "fp32":
            copies = 2 * (self.trained + (0 if config.grad_checkpointing else self.frozen))
        return int(blocks + block / 2 + text * 6 * size + copies)

    def changed(self, **keys: Any) -> Footprint:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **keys))


def describe_memory(footprint: Footprint, capacity: int | None) -> list[str]:
    """The plan and, if it exceeds ``capacity`` bytes, changes that add up until it fits."""
    is_accumulating = footprint.config.step_in_backward and footprint.config.gradient_accumulation_steps > 1
    notes = {
        "activations": f" (estimated, for {footprint.config.train_batch_size} x {footprint.image_tokens:,} "
        f"image and {footprint.sizes.text_tokens} text tokens)",
        "gradients": " (accumulation keeps them all, even when stepping in backward)" * is_accumulating,
        "Muon's iteration": " (beyond the activations' room)" * (not footprint.config.step_in_backward),
        "optimizer state": " (unknown before a step)" if footprint.state_bytes is None else "",
    }
    sizes = {**footprint.parts(), "total": footprint.total()}
    lines = ["Memory on each device:"]
    lines += [f"  {name:<17}{as_size(size):>8}{notes.get(name, '')}" for name, size in sizes.items()]
    if capacity is not None:
        lines += _verdict(footprint, capacity)
    if phases := footprint.other_phases():
        lines.append("At other times (estimated):")
    for name, size in phases.items():
        title, otherwise = _PHASES[name]
        fits = capacity is None or size + RESERVE <= capacity
        lines.append(f"  {title:<18}{as_size(size):>7}{'' if fits else f' (no room: {otherwise})'}")
    return lines


def _verdict(footprint: Footprint, capacity: int) -> list[str]:
    room = f"{as_size(capacity)}, less {as_size(RESERVE)} for CUDA itself"
    if footprint.total() + RESERVE <= capacity:
        return [f"That fits in {room}."]
    lines = [f"That does not fit in {room}. Each of these adds to those before it:"]
    for advice, smaller in _savings(footprint):
        if smaller.total() < footprint.total():
            lines.append(f"  {as_size(smaller.total()):>9} with {advice}")
        footprint = smaller
        if footprint.total() + RESERVE <= capacity:
            return lines
    return [*lines, "Even that is too much: choose a smaller model or image_size."]


def _savings(plan: Footprint) -> Iterator[tuple[str, Footprint]]:
    """Those that change the training least come first."""
    config = plan.config
    yield "grad_checkpointing=True", (plan := plan.changed(grad_checkpointing=True))
    if config.step_in_backward:
        yield "train_batch_size=1", (plan := plan.changed(train_batch_size=1))
    else:
        passes = config.train_batch_size * config.gradient_accumulation_steps
        plan = plan.changed(train_batch_size=1, gradient_accumulation_steps=passes)
        yield f"train_batch_size=1 gradient_accumulation_steps={passes}", plan
    if config.lora is None:
        yield "ema_device=cpu", (plan := plan.changed(ema_device="cpu"))
        if (plan.state_bytes or 0) > 1.5 * _8BIT_STATE * plan.trained:
            plan = dataclasses.replace(plan, state_bytes=int(_8BIT_STATE * plan.trained), temporaries=0)
            yield "an 8-bit optimizer, such as CautiousCAME", plan
    plan = plan.changed(weight_dtype="bf16", mixed_precision="bf16")
    condition = (
        "and another checkpoint, one that runs" if is_made_for_fp16(config) else "if the checkpoint runs"
    )
    yield f"weight_dtype=bf16 mixed_precision=bf16, {condition} in bf16", plan
    if config.lora is not None:
        return
    if plan.world_size > 1:
        yield "use_fsdp=True", (plan := plan.changed(use_fsdp=True))
    plan = plan.changed(step_in_backward=True, gradient_accumulation_steps=1)
    yield "step_in_backward=True gradient_accumulation_steps=1", plan
    if (plan.state_bytes or 0) > 1.5 * _4BIT_STATE * plan.trained:
        plan = dataclasses.replace(plan, state_bytes=int(_4BIT_STATE * plan.trained), temporaries=0)
        yield "CautiousCAME, and optimizer.optim_bits=4", plan
    if config.load_from:
        whole = plan.trained + plan.frozen
        adapters = int(_LORA_SHARE * whole)
        plan = dataclasses.replace(plan, trained=adapters, frozen=whole, state_bytes=2 * adapters)
        yield "lora.rank=16", plan.changed(lora=dict(rank=16))
