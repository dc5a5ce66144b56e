"""What a diffusion transformer is taught to predict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.models.transformers import PIXART_VAE_FACTOR, Transformer, predict


class Problem(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor


Objective = Callable[[Batch], Problem]


@dataclasses.dataclass(frozen=True)
class FlowMatching:
    """Sana's objective: the velocity ``noise − x`` at ``(1 − σ)·x + σ·noise``, for a logit-normal σ.

    The logit of σ has the given mean and deviation. Then a ``shift`` above 1 moves σ towards noise, as the
    pipeline's scheduler does when it samples.
    """

    shift: float = 1.0
    last_timestep: float = 1000.0
    logit_mean: float = 0.0
    logit_std: float = 1.0

    def __call__(self, batch: Batch) -> Problem:
        sigma = (self.logit_mean + self.logit_std * torch.special.ndtri(batch.quantiles)).sigmoid()
        sigma = self.shift * sigma / (1 + (self.shift - 1) * sigma)
        noisy = torch.lerp(batch.latents, batch.noise, sigma.view(-1, 1, 1, 1))
        return Problem(noisy, sigma * self.last_timestep, batch.noise - batch.latents)


@dataclasses.dataclass
class NoisePrediction:
    """PixArt's objective: the noise in ``√ᾱ·x + √(1 − ᾱ)·noise``, at a uniform timestep."""

    alphas_cumprod: Tensor

    def __call__(self, batch: Batch) -> Problem:
        timesteps = (batch.quantiles * len(self.alphas_cumprod)).long()
        self.alphas_cumprod = self.alphas_cumprod.to(timesteps.device, non_blocking=True)
        alpha = self.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noisy = alpha.sqrt() * batch.latents + (1 - alpha).sqrt() * batch.noise
        return Problem(noisy, timesteps, batch.noise)


def with_noise_levels(objective: Objective, config: TrainConfig) -> Objective:
    """Apply the config's ``flow_shift``, ``logit_mean`` and ``logit_std``."""
    logits = (config.logit_mean or 0.0, config.logit_std or 1.0)
    if isinstance(objective, FlowMatching):
        return FlowMatching(config.flow_shift or objective.shift, objective.last_timestep, *logits)
    if config.flow_shift or logits != (0, 1):
        warn("flow_shift, logit_mean and logit_std do nothing for PixArt, whose timesteps are uniform.")
    return objective


class DiffusionModel(nn.Module):
    """A transformer with the objective that it trains on. It gives a batch's loss."""

    def __init__(
        self, transformer: Transformer, objective: Objective, vae_factor: int = PIXART_VAE_FACTOR
    ) -> None:
        super().__init__()
        self.transformer = transformer
        self.objective = objective
        self.vae_factor = vae_factor

    def forward(self, batch: Batch) -> Tensor:
        noisy, timesteps, target = self.objective(batch)
        prediction = predict(self.transformer, noisy, timesteps, batch.text, batch.text_mask, self.vae_factor)
        return F.mse_loss(prediction, target)
