"""Turns elementwise math into a rule, with this driver as its reference."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin.backends.reference.view import View, assign, is_finite
from mmopt_plugin.backends.rule import Elementwise, Passes, Rule, fits_kernels
from mmopt_plugin.backends.vocabulary import ValueTuple
from mmopt_plugin.state.spec import StateSpec

_LARGEST_SQUARABLE = 2.0**64 - 2.0**40  # in fp32


def elementwise_rule(
    math: Elementwise, full: dict[str, StateSpec], scalars: dict[str, StateSpec] | None = None
) -> Rule:
    """Make a rule from elementwise math. ``full`` and ``scalars`` declare the states it gets, in order."""
    scalars = scalars or {}
    if scalars and not math.measure:
        raise ValueError(f"the scalars {tuple(scalars)} need measure and decide, which update them")
    if any(spec.shape != (1,) or not spec.replicated for spec in scalars.values()):
        raise ValueError(f"the scalars {tuple(scalars)} must have the shape (1,), and be replicated")
    driver: Any = _skipping_tensors if math.measure else _skipping_elements
    names = tuple(full), tuple(scalars)
    reference = partial(driver, math=math, full=names[0], scalars=names[1])
    sums = ((3 if math.measure else 1,),)
    if fits_kernels(math, len(full), len(scalars)):
        return Rule(reference, full | scalars, sums, math, *names)
    reason = "the kernels take at most two full-size states and two scalars"
    return Rule(reference, full | scalars, sums, None, *names, unfused_because=reason)


def _advance(
    math: Elementwise, h: Any, g: Tensor, p: Tensor | None, state: ValueTuple, scalars: ValueTuple, rate: Any
) -> tuple[Tensor, ValueTuple]:
    """Run the math's ``advance``.

    The drivers overwrite the inputs, so an input that the math hands back in another role is copied.
    """
    direction, new = math.advance(h, g, p, state, scalars, rate)
    inputs = set(map(id, (g, p, *state)))
    new = tuple(
        value.clone() if id(value) in inputs and value is not old else value
        for value, old in zip(new, state, strict=True)
    )
    return direction.clone() if id(direction) in inputs else direction, new


def _skipping_elements(
    view: View, h: Any, *, math: Elementwise, full: tuple[str, ...], scalars: tuple[str, ...]
) -> Passes:
    # Ones and zeros as floats: on a CPU, booleans and `where` cost as much as three other operations each.
    g = torch.nan_to_num(view.grad(), out=view.temporary()).clamp_(-_LARGEST_SQUARABLE, _LARGEST_SQUARABLE)
    old = tuple(map(view.read, full))
    direction, new = _advance(math, h, g, view.weight() if math.reads_weight else None, old, (), h.lr)
    good = g.eq_(view.grad())
    for index in range(len(full)):
        old[index].lerp_(new[index], good)
    del new
    for index, name in enumerate(full):
        if view.is_coded(name):
            view.write(name, old[index])
    del old
    view.descend(direction, good, h.lr, h.lr * h.decay, good)
    del direction

    view.ok = good.amin() if good.numel() else good.new_ones(())
    if view.is_sharded:
        (verdict,) = yield (view.ok.log(),)
        view.ok = verdict.isfinite()


def _skipping_tensors(
    view: View,
    h: Any,
    gradient: Callable[[], Tensor] | None = None,
    *,
    math: Elementwise,
    full: tuple[str, ...],
    scalars: tuple[str, ...],
) -> Passes:
    assert math.measure and math.decide
    stored = [view.read(name, ()) for name in scalars]
    before = tuple(scalar.clone() for scalar in stored)

    def inputs() -> tuple[Any, ...]:
        p = view.weight() if math.reads_weight else None
        return h, (gradient or view.grad)(), p, tuple(map(view.read, full)), before

    first, second, third = (term.sum() for term in math.measure(*view.once(inputs)))
    (sums,) = yield (torch.stack([first, second, third]),)
    ok = view.ok = is_finite(sums).all()
    factor, after = math.decide(h, sums.where(ok, 0.0).unbind(), before)
    view.report(factor)
    for scalar, value in zip(stored, after, strict=True):
        assign(scalar, value, ok)

    direction, new = _advance(math, *view.once(inputs), h.lr * factor)  # type: ignore[call-arg]
    for name, value in zip(full, new, strict=True):
        view.write(name, value, ok)
    del new
    view.descend(direction.where(ok, 0.0), factor.where(ok, 0.0), h.lr, h.lr * h.decay, ok)
