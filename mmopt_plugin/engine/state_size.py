"""How much state an algorithm keeps, from shapes alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, role_of


def trained_rules(
    algorithm: Algorithm, groups: Sequence[Group], states: Mapping[Tensor, State]
) -> Iterator[tuple[Tensor, Group, Rule]]:
    """Yield each weight that trains, with its group and its rule."""
    for group in groups:
        for position, param in enumerate(group["params"]):
            if param.requires_grad:
                state = states.get(param, {})
                own = algorithm.for_weight(param, group, state, role_of(group, position))
                yield param, group, algorithm.rule(tuple(param.shape), own, state)


def nbytes(rule: Rule, param: Tensor) -> int:
    return sum(spec.nbytes(param.dtype) for spec in rule.state.values())
