"""What a run will keep on its device, and what to change if that is too much."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from mmopt_plugin.core import bucket_bytes
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.models.precision import is_made_for_fp16
from mmopt_plugin.trainer.models.transformers import Transformer, is_sana
from mmopt_plugin.trainer.runner.dry_run import as_size
from mmopt_plugin.trainer.tasks.task import Sizes

# The CUDA context, the libraries' workspaces and the allocator's gaps. An allowance, not a measurement.
RESERVE = 1_000_000_000
_8BIT_STATE, _4BIT_STATE = 1.03, 0.55  # bytes per parameter
_LORA_SHARE = 0.01  # about what rank 16 adds to these models
# What the plan calls the other models' work, and what follows if the card has no room for it.
_OTHER_WORK = {
    "pictures": ("encoding pictures", "choose a smaller image_size"),
    "captions": ("encoding captions", "the CPU does it"),
    "samples": ("drawing samples", "they are skipped"),
}


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The sizes that decide a run's memory, on each process."""

    transformer: Transformer
    sizes: Sizes
    state_bytes: int | None
    config: TrainConfig
    world_size: int
    temporaries: int = 0  # the bytes that Muon's Newton-Schulz iteration needs during a step
    adapters: int = 0  # the parameters of a LoRA that is only advised, and not in the transformer

    @property
    def trained(self) -> int:
        return self.adapters or self.transformer.num_parameters(only_trainable=True)

    @property
    def frozen(self) -> int:
        return self.transformer.num_parameters() + self.adapters - self.trained

    @property
    def image_tokens(self) -> int:
        return (self.sizes.latent_side // self.transformer.config.patch_size) ** 2

    def parts(self) -> dict[str, int]:
        """Return the bytes of everything that a training step holds, by its name in the plan."""
        config, blocks = self.config, self.transformer.transformer_blocks
        shards = self.world_size if config.use_fsdp else 1
        frozen_size = 2 if config.weight_dtype == "bf16" else 4
        trained_size = 4 if config.lora else frozen_size
        gradients = self.trained * trained_size
        if config.step_in_backward and config.gradient_accumulation_steps == 1:
            largest = max(p.numel() for p in self.transformer.parameters() if p.requires_grad)
            gradients = min(gradients, bucket_bytes(gradients) + largest * trained_size)
        sharded = {
            "weights": self.trained * trained_size + self.frozen * frozen_size,
            "gradients": gradients,
            "optimizer state": self.state_bytes or 0,
            "average": 4 * self.trained if config.ema_rate and config.ema_device != "cpu" else 0,
        }
        parts = {name: size // shards for name, size in sharded.items()}
        if config.use_fsdp:
            # The weights outside the transformer blocks stay whole. One of those is gathered while the one
            # before it works, and its whole gradient is copied to be reduced.
            inside = sum(p.numel() for p in blocks[0].parameters())
            outside = self.trained + self.frozen - len(blocks) * inside
            parts["gathered blocks"] = (2 * outside + (2 if config.lora else 4) * inside) * frozen_size
        activations = self._activations()
        if self.temporaries:  # a plain step finds the room of the activations free
            parts["Muon's iteration"] = max(self.temporaries - activations * (not config.step_in_backward), 0)
        return {**parts, "activations": activations}

    def total(self) -> int:
        return sum(self.parts().values())

    def other_peaks(self) -> dict[str, int]:
        """Return the peaks while the VAE or the text encoder works, which may exceed training's."""
        parts, config = self.parts(), self.config
        resting = parts["weights"] + parts["optimizer state"] + parts["average"]
        if self.world_size > 1 and not config.use_fsdp:
            resting += parts["gradients"]  # DDP's buckets
        peaks = {"pictures": self.sizes.vae_encoder, "captions": self.sizes.text_encoder}
        if self.sizes.vae_decoder and config.validation_prompts != []:  # the last ones have the card alone
            peaks["samples"] = self.sizes.vae_decoder + (resting if config.eval_sampling_steps else 0)
        return {name: peak for name, peak in peaks.items() if peak}

    def _activations(self) -> int:
        config, model = self.config, self.transformer.config
        is_autocast = config.mixed_precision != "no"
        size = 2 if is_autocast or config.weight_dtype == "bf16" else 4
        per_token = config.train_batch_size * model.num_attention_heads * model.attention_head_dim
        image, text = per_token * self.image_tokens, per_token * self.sizes.text_tokens
        # What a transformer block keeps of each image token for the backward pass, in multiples of its width.
        kept, kept_in_fp32 = (14 + 8 * model.mlp_ratio, 4) if is_sana(self.transformer) else (22, 0)
        # A frozen layer keeps no input. Only in fp32, though, does an adapter not keep a copy of its own.
        kept -= 6 if config.lora and size == 4 else 0
        one = image * (kept * size + kept_in_fp32 * 4) + text * 3 * size
        # With checkpointing, each keeps its input alone. The backward pass needs room for half of one more.
        every = one + model.num_layers * image * size if config.grad_checkpointing else model.num_layers * one
        copies = 0  # that autocast makes of fp32 weights
        if is_autocast and config.weight_dtype == "fp32":
            copies = 2 * (self.trained + (0 if config.grad_checkpointing else self.frozen))
        return int(every + one / 2 + text * 6 * size + copies)

    def changed(self, **keys: Any) -> Footprint:
        """Return the footprint with these keys of the config changed."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **keys))


def describe_memory(footprint: Footprint, capacity: int | None) -> list[str]:
    """Return the plan's lines and, if it exceeds ``capacity`` bytes, changes that add up until it fits."""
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
        lines += _advice_to_fit(footprint, capacity)
    if peaks := footprint.other_peaks():
        lines.append("At other times (estimated):")
    for name, size in peaks.items():
        title, otherwise = _OTHER_WORK[name]
        fits = capacity is None or size + RESERVE <= capacity
        lines.append(f"  {title:<18}{as_size(size):>7}{'' if fits else f' (no room: {otherwise})'}")
    return lines


def _advice_to_fit(footprint: Footprint, capacity: int) -> list[str]:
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
    """Yield each change that saves memory, with the plan after it. The mildest come first."""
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
    needs = "and another checkpoint, one that runs" if is_made_for_fp16(config) else "if the checkpoint runs"
    yield f"weight_dtype=bf16 mixed_precision=bf16, {needs} in bf16", plan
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
        adapters = int(_LORA_SHARE * (plan.trained + plan.frozen))
        plan = dataclasses.replace(plan, adapters=adapters, state_bytes=2 * adapters)
        yield "lora.rank=16", plan.changed(lora=dict(rank=16))
