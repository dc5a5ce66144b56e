"""How much state an algorithm keeps, from shapes alone; and why, when that is more than people expect."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, role_of
from mmopt_plugin.state.spec import Shape, arithmetic_dtype


class Surprise(NamedTuple):
    message: str
    exceeds_adamw: bool


def trained_rules(
    algorithm: Algorithm, groups: Sequence[Group], states: Mapping[Tensor, State]
) -> Iterator[tuple[Tensor, Group, Rule]]:
    for group in groups:
        for position, param in enumerate(group["params"]):
            if param.requires_grad:
                state = states.get(param, {})
                own = algorithm.settings_of(param, group, state, role_of(group, position))
                yield param, group, algorithm.rule(tuple(param.shape), own, state)


def nbytes(rule: Rule, param: Tensor) -> int:
    return sum(spec.nbytes(param.dtype) for spec in rule.state.values())


def surprise(
    algorithm: Algorithm, name: str, groups: Sequence[Group], states: Mapping[Tensor, State]
) -> Surprise | None:
    """If the state is larger than AdamW's, or than half of that where it is to be quantised."""
    share = 0.5 if all(map(algorithm.is_quantised, groups)) else 1.0
    total = adamw = 0
    excess = Counter[str]()
    examples: dict[str, Shape] = {}
    for param, group, rule in trained_rules(algorithm, groups, states):
        ours, theirs = nbytes(rule, param), 2 * arithmetic_dtype(param.dtype).itemsize * param.numel()
        total, adamw = total + ours, adamw + theirs
        if ours > share * theirs:
            cause = _cause(algorithm, tuple(param.shape), group, rule)
            excess[cause] += ours - int(share * theirs)
            examples[cause] = max(examples.get(cause, ()), tuple(param.shape), key=math.prod)
    if total <= share * adamw:
        return None
    ((cause, _),) = excess.most_common(1)
    message = (
        f"{name} needs {total:,} bytes of state for these weights, more than {'half of ' * (total <= adamw)}"
        f"AdamW's {adamw:,}. The main cause is tensors such as {examples[cause]}: {cause}."
    )
    return Surprise(message, total > adamw)


def _cause(algorithm: Algorithm, shape: Shape, group: Group, rule: Rule) -> str:
    if cause := algorithm.explain_size(shape, group, rule):
        return cause
    if len(shape) < 2:
        return "vectors are never factored or quantised. Lion keeps 4 bytes per parameter on any shape"
    if algorithm.is_quantised(group) and not any(spec.code for spec in rule.state.values()):
        return f"they are too small for min_8bit_size={group['min_8bit_size']}. Lower that to quantise them"
    return (
        "they are so thin that the statistics and scales of their rows and columns outweigh the savings. "
        "Lion keeps 4 bytes per parameter on any shape"
    )
