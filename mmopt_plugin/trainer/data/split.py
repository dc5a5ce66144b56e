"""Decides which pictures are held out, so that none that the weights have trained on ever is."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.log import logger

# What a picture is known by, the surest first: a hash of its content, and one of its path.
Marks = tuple[str, ...]
_SEARCH_EFFORT = 2_000_000  # names that find_held_out may go through, which takes about a second


@dataclasses.dataclass(frozen=True)
class Split:
    """The marks of all pictures that a model's runs have used, those that have since been removed too."""

    trained: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()

    @classmethod
    def from_record(cls, record: Mapping[str, str]) -> Split:
        return cls(frozenset(record["trained"].split()), frozenset(record["held_out"].split()))

    def as_record(self) -> dict[str, str]:
        return {"trained": " ".join(sorted(self.trained)), "held_out": " ".join(sorted(self.held_out))}

    def after(self, trained: Iterable[Marks], held_out: Iterable[Marks]) -> Split:
        """Return the split once a run has used these pictures."""
        learnt, spared = (frozenset(itertools.chain.from_iterable(side)) for side in (trained, held_out))
        return Split(self.trained | learnt, self.held_out - learnt | spared)

    def choose(self, pictures: Mapping[str, Marks], share: float | None) -> set[str]:
        """Return the names to hold out: those that were before, and new pictures up to the share.

        A share of 0 trains on all. Copies of one picture stay together.
        """
        if share == 0:
            return set()
        if share and len(pictures) < 2:
            raise ConfigError("data.validation_share: the folder has one picture, so none can be held out.")
        wanted = count_of(share, len(pictures)) if share else 0
        sides = {name: self._was_trained(marks) for name, marks in pictures.items()}
        learnt = {pictures[name][0] for name, was_trained in sides.items() if was_trained}
        contents = {pictures[name][0] for name, was_trained in sides.items() if was_trained is False} - learnt
        for name in in_order(pictures):
            if len(contents) < wanted and pictures[name][0] not in learnt:
                contents.add(pictures[name][0])
        chosen = {name for name, marks in pictures.items() if marks[0] in contents}
        if wanted and not chosen:
            raise ConfigError(
                "data.validation_share: the model has trained on all of these pictures, or its run has left "
                "no record of which, so none can be held out. Put new ones in a data.validation_root, or set "
                "data.validation_share=0."
            )
        if len(chosen) == len(pictures):
            raise ConfigError(
                "data: every picture is held out, or is a copy of one that is, so none is left to train. Add "
                "pictures, or set data.validation_share=0."
            )
        if len(chosen) != wanted:
            logger.info(
                f"{len(chosen):,} pictures are held out, where data.validation_share asks for {wanted:,}: "
                "a picture and its copies stay on the side where they were. A share of 0 trains on all."
            )
        return chosen

    def _was_trained(self, marks: Marks) -> bool | None:
        """Tell whether the picture was trained on or held out. None for a new one."""
        known = (mark for mark in marks if mark in self.trained or mark in self.held_out)
        return next((mark in self.trained for mark in known), None)


def count_of(share: float, total: int) -> int:
    """Return how many to hold out: at least one, and never all."""
    return min(max(round(share * total), 1), total - 1)


def in_order(names: Iterable[str]) -> list[str]:
    """Shuffle by name alone, so that runs with other seeds hold out the same pictures."""
    return sorted(names, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())


def describe_held_out(seeds: Collection[int]) -> str:
    """Describe the held-out examples by their noise seeds, which tell them from others."""
    return f"{len(seeds)} with the checksum {zlib.crc32(repr(sorted(seeds)).encode()):08x}"


def find_held_out(names: Iterable[str], description: str, seed_of: Callable[[str], int]) -> Sequence[str]:
    """Find the names that ``describe_held_out`` has described, for a run that recorded nothing else.

    They came first ``in_order``, but pictures that were added since may stand between them.
    """
    count, ordered = int(description.split()[0]), in_order(names)
    seeds = [seed_of(name) for name in ordered]
    choices = (
        (*earlier, last)
        for last in range(count - 1, len(ordered))
        for earlier in itertools.combinations(range(last), count - 1)
    )
    for choice in itertools.islice(choices, _SEARCH_EFFORT // (count + 10) + 1):
        if describe_held_out([seeds[index] for index in choice]) == description:
            return [ordered[index] for index in choice]
    return []
