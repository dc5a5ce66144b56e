"""What each update trains on.

A run reads one endless stream of shuffled epochs. The example at a position of that stream, its noise, its
time and its caption dropout depend on the seed and the position alone. So a resumed run needs no random
state, and any split of a batch over processes and accumulation steps sees the same data.

With several shapes, each bucket has such a stream of its own, and an update reads from the one that is
furthest behind in its epochs. So every picture is seen equally often, to within one update per bucket.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.split import Split

_ORDER, _NOISE, _VARIATION, _VALIDATION = range(4)  # independent random streams of one seed
_VALIDATION_LEVELS = 4
_TEXT_STEP = 64  # tokens


@dataclasses.dataclass(eq=False)
class Examples:
    """A run's data: latents (channels, height, width), each with its text features (tokens, channels)."""

    latents: Any  # a FeatureCache, or a tensor with a row for each
    texts: Any
    keys: Sequence[tuple[Sequence[Any], Sequence[Any]]]  # of each example's latents, and of its captions
    empty_text: Tensor  # the features of a dropped caption
    # The examples of an epoch by their size, such as "640x384". One may be listed several times.
    buckets: Mapping[str, Sequence[int]]
    held_out_names: Mapping[int, str]  # of the examples that are in no bucket
    seed_of: Callable[[str], int]
    split: Split  # what this run and those before it have trained on and held out

    @property
    def held_out(self) -> list[int]:
        return list(self.held_out_names)

    def noise_seed(self, index: int) -> int:
        """Return a held-out example's seed, which stays the same when other examples come and go."""
        return self.seed_of(self.held_out_names[index])

    def __len__(self) -> int:
        """Count the examples that are trained on."""
        return len(self.keys) - len(self.held_out_names)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        latent_keys, text_keys = self.keys[index]
        return self.latents[latent_keys[0]], self.texts[text_keys[0]]

    def varied(self, index: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the example as one epoch sees it: perhaps flipped, or with another of its captions."""
        latent_key, text_key = (keys[int(random.random() * len(keys))] for keys in self.keys[index])
        return self.latents[latent_key], self.texts[text_key]


class Batch(NamedTuple):
    """One micro-batch, with its noise."""

    latents: Tensor
    noise: Tensor
    quantiles: Tensor  # uniform in [0, 1); the objective turns each into a noise level
    text: Tensor
    text_mask: Tensor

    def to(self, device: torch.device) -> Batch:
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a run has come. The two counts are independent, as the batch size may change on resume."""

    steps: int = 0
    samples: int = 0
    # Each bucket's size, and the samples read from it.
    buckets: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)


def pad_texts(texts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Stack features of different lengths, and return them with their attention mask.

    They are padded to one of few lengths, since cuDNN's attention stalls a GPU to plan for each new shape.
    """
    lengths = torch.tensor([len(text) for text in texts])
    longest = int(lengths.max())
    extra = -longest % _TEXT_STEP if longest > 1 else 0  # one token is a class label, and always one
    padded = F.pad(pad_sequence(list(texts), batch_first=True), (0, 0, 0, extra))
    return padded, (torch.arange(longest + extra) < lengths[:, None]).long()


def effective_batch_size(config: TrainConfig, world_size: int) -> int:
    return config.train_batch_size * world_size * config.gradient_accumulation_steps


def validation_batch(examples: Examples, index: int, seed: int) -> Batch:
    """Return one example at evenly spread noise levels, with the same noise every time."""
    latent, text = examples[index]
    random = np.random.default_rng([seed, _VALIDATION, examples.noise_seed(index)])
    noise = torch.from_numpy(random.standard_normal((_VALIDATION_LEVELS, *latent.shape), dtype=np.float32))
    quantiles = (torch.arange(_VALIDATION_LEVELS) + 0.5) / _VALIDATION_LEVELS
    return Batch(latent.expand_as(noise), noise, quantiles, *pad_texts([text] * _VALIDATION_LEVELS))


@functools.lru_cache(maxsize=32)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)


class UpdateBatches(Dataset[list[Batch]]):
    """A dataset whose item ``i`` holds this process's micro-batches for update ``i``."""

    def __init__(
        self, examples: Examples, config: TrainConfig, start: Progress, rank: int = 0, world_size: int = 1
    ) -> None:
        self.examples = examples
        self.config = config
        self.start = start
        self.rank = rank
        self.samples_per_update = effective_batch_size(config, world_size)
        self.metainfo: dict[str, str] = {}  # mmengine warns about a dataset without one
        self._sizes = {name: len(members) for name, members in examples.buckets.items()}
        if self._sizes == {name: size for name, (size, _) in start.buckets.items()}:
            self._read_at_start = {name: start.buckets[name][1] for name in self._sizes}
        else:  # a new run, or other data: every bucket is as far into its epochs as the run is
            epoch = sum(self._sizes.values())
            self._read_at_start = {name: start.samples * size // epoch for name, size in self._sizes.items()}
        self._cursor = (start.steps, dict(self._read_at_start))

    def __len__(self) -> int:
        limits = [limit for limit in (self.config.max_steps, self.last_step_of_epochs()) if limit is not None]
        return max(min(limits), self.start.steps)

    def __getitem__(self, step: int) -> list[Batch]:
        if step < self.start.steps:
            return []  # mmengine fetches and drops every finished step when it resumes
        size, count = self.config.train_batch_size, self.config.gradient_accumulation_steps
        read = self._read_after(step)
        bucket, samples = self._furthest_behind(read), self.progress_after(step).samples
        first = self.rank * size * count
        draws = [
            self._draw(bucket, read[bucket] + i, samples + i) for i in range(first, first + size * count)
        ]
        return [_stacked(draws[i : i + size]) for i in range(0, len(draws), size)]

    def last_step_of_epochs(self) -> int | None:
        """Return the step by which every example has been seen ``num_epochs`` times."""
        if not (epochs := self.config.num_epochs):
            return None
        left = (max(epochs * size - self._read_at_start[name], 0) for name, size in self._sizes.items())
        return self.start.steps + sum(-(-samples // self.samples_per_update) for samples in left)

    def progress_after(self, steps: int) -> Progress:
        samples = self.start.samples + (steps - self.start.steps) * self.samples_per_update
        buckets = {name: (self._sizes[name], read) for name, read in self._read_after(steps).items()}
        return Progress(steps, samples, buckets)

    def _read_after(self, steps: int) -> dict[str, int]:
        """Count the samples read from each bucket after these steps.

        Steps are asked for in order, so this goes on from the last one.
        """
        done, read = self._cursor if self._cursor[0] <= steps else (self.start.steps, self._read_at_start)
        read = dict(read)
        for _ in range(done, steps):
            read[self._furthest_behind(read)] += self.samples_per_update
        self._cursor = (steps, read)
        return read

    def _furthest_behind(self, read: Mapping[str, int]) -> str:
        return min(read, key=lambda name: read[name] / self._sizes[name])

    def _draw(self, bucket: str, in_bucket: int, position: int) -> tuple[Tensor, Tensor, float, Tensor]:
        members, seed = self.examples.buckets[bucket], self.config.seed
        epoch, offset = divmod(in_bucket, len(members))
        index = members[_epoch_order(seed, epoch, len(members))[offset]]
        latent, text = self.examples.varied(index, np.random.default_rng([seed, _VARIATION, position]))
        random = np.random.default_rng([seed, _NOISE, position])
        noise = torch.from_numpy(random.standard_normal(tuple(latent.shape), dtype=np.float32))
        quantile, dropout = random.random(2, dtype=np.float32).tolist()
        if dropout < self.config.class_dropout_prob:
            text = self.examples.empty_text
        return latent, noise, quantile, text


def _stacked(draws: Sequence[tuple[Tensor, Tensor, float, Tensor]]) -> Batch:
    latents, noise, quantiles, texts = zip(*draws, strict=True)
    return Batch(torch.stack(latents), torch.stack(noise), torch.tensor(quantiles), *pad_texts(texts))
