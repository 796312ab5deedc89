"""`fit`: the quickest plan under which a whole step fits on a device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jmp_scale._autocast.fitting import Costs, Fitted, Request, requested
from jmp_scale._autocast.report import MemoryPlan, describe_budget
from jmp_scale._common import nnx
from jmp_scale._common.progress import Stages, stages_shown
from jmp_scale._common.report import byte_size
from jmp_scale._memory.choices import Choices
from jmp_scale._memory.sizes import Size, as_bytes
from jmp_scale._targets.api import lowered_for, target_of
from jmp_scale._targets.report import Estimate, milliseconds
from jmp_scale._training import room

_UNLIMITED = 2**60
_MOST_ATTEMPTS = 6


class DoesNotFitError(ValueError):
    """No plan brings a step within its memory."""


class FittedStep:
    """What `fit` returns. Call it, jit it or lower it as you would the step, or print it.

    Attributes:
      estimate: The `Estimate` of the step, as it was compiled with these plans.
      plans: What was chosen for each `autocast` function that the step differentiates.
    """

    def __init__(
        self, step: Any, request: Request, estimate: Estimate, plans: Sequence[MemoryPlan]
    ) -> None:
        self._step, self._request = step, request
        self.estimate, self.plans = estimate, tuple(plans)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes a step."""
        with requested(self._request):
            return self._step(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the step, as the same method of a jitted function does."""
        with requested(self._request):
            return self._step.trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Lowers the step, as the same method of a jitted function does."""
        with requested(self._request):
            return self._step.lower(*args, **kwargs)

    def __repr__(self) -> str:
        cost = self.estimate
        line = f"The step's peak is {byte_size(cost.peak_bytes)}"
        line += f" of {byte_size(cost.usable_bytes or 0)}"
        time = f", in a roofline time of {milliseconds(cost.seconds)}" if cost.seconds else ""
        changes = [f"- It {change}." for plan in self.plans for change in plan.changes]
        lines = [f"{line} on {cost.target}{time} ({cost.basis})."]
        return "\n".join([*lines, *(changes or ["It fits as it is, so nothing was changed."])])


@dataclasses.dataclass
class _Attempt:
    """The step under one budget for its `autocast` functions."""

    budget: int
    choices: list[Choices] = dataclasses.field(default_factory=list)
    plans: list[MemoryPlan] = dataclasses.field(default_factory=list)
    gradients: int = 0

    def note(self, fitted: Fitted) -> None:
        self.choices.append(fitted.choices)
        self.plans.append(describe_budget(fitted))
        self.gradients = max(self.gradients, fitted.gradients)

    @property
    def expected(self) -> int:
        return max((plan.expected_bytes for plan in self.plans), default=0)


def _search(
    lower: Callable[[], Callable[[], Estimate]], limit: int, costs: Costs, stages: Stages
) -> list[tuple[_Attempt, Estimate]]:
    """Compiles one plan after another. Each budget corrects the last by what the compiler said."""
    tried: list[tuple[_Attempt, Estimate]] = []
    budget, too_much = _UNLIMITED, math.inf
    for number in range(1, _MOST_ATTEMPTS + 1):
        has_fitted = any(cost.fits for _, cost in tried)
        attempt = _Attempt(1 if number == _MOST_ATTEMPTS and not has_fitted else budget)
        extremes = {_UNLIMITED: "the default plan", 1: "the smallest plan"}
        stages.start(f"trying {extremes.get(attempt.budget, 'another plan')}")
        with requested(Request(attempt.budget, costs, attempt.note)):
            compile_it = lower()
            if any(attempt.choices == earlier.choices for earlier, _ in tried):
                break
            cost = stages.advance(compile_it())
        tried.append((attempt, cost))
        is_last = number == 1 if cost.fits else attempt.budget == 1
        if not attempt.plans or is_last:
            break
        too_much = too_much if cost.fits else min(too_much, attempt.expected)
        budget = int(max(min(attempt.expected + limit - cost.peak_bytes, 0.98 * too_much), 1))
    return tried


def _limit(target: str | None, memory: Size | None) -> int:
    card = target_of(target)
    limit = card.usable_bytes if memory is None else as_bytes(memory)
    if limit is None:
        raise ValueError(f"{card.name} does not report its memory. Give it, as memory='16 GiB'.")
    if target is not None and card.memory_bytes and limit > card.memory_bytes:
        raise ValueError(
            f"memory={memory!r} is more than the {byte_size(card.memory_bytes)} of {card.name}. "
            "Lower it, or name a larger target."
        )
    return limit


def _jitted(step: Callable[..., Any], args: Sequence[object], donated: int | Sequence[int]) -> Any:
    is_plain = all(hasattr(x, "dtype") or isinstance(x, int | float) for x in jax.tree.leaves(args))
    if hasattr(step, "lower") and (donated in ((), []) or not is_plain):
        return step
    if not is_plain:
        raise TypeError(
            "args hold values that jax.jit cannot take, such as functions or strings. Jit step "
            "yourself, as with static_argnums or equinox.filter_jit."
        )
    jit = nnx.loaded().jit if nnx.holds_node(args) else jax.jit
    return jit(lambda *args, **kwargs: step(*args, **kwargs), donate_argnums=donated)


def fit(
    step: Callable[..., Any],
    *args: object,
    target: str | None = None,
    memory: Size | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> FittedStep:
    """Finds the quickest plan under which a whole step fits on a device, and checks it.

    It gives a budget to the `autocast` functions that the step differentiates, and compiles the
    step, until the compiler's own figure is within the memory. Nothing is run. Each attempt is
    shown on standard error.

    Args:
      step: The training step, jitted or not.
      *args: Its arguments, as for `estimate`. They may be shapes, and their shardings count.
      target: The name of a card, as for `estimate`, or None for the attached device.
      memory: The most that the step's peak may be on one device, in bytes or as a text such as
        `"20 GiB"`. The default is what JAX can use of the target. It may be more, up to the card's
        size, if you raise `XLA_CLIENT_MEM_FRACTION` to match.
      donate_argnums: The arguments whose memory the results may reuse, as for `jax.jit`. Give them
        here even if `step` is already jitted with them.

    Returns:
      The jitted step with that plan. Print it to see what was chosen.

    Raises:
      ValueError: If nothing fits. The message says what takes the memory, and what would make room.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> loss_fn = jms.autocast(lambda w, x: jnp.tanh(x @ w).sum(), "mixed")
      >>> w, x = jnp.zeros((8, 8)), jnp.ones((4, 8))
      >>> step = jms.fit(lambda w, x: w - jax.grad(loss_fn)(w, x), w, x, memory="1 MiB")
      >>> step.estimate.fits, float(step(w, x)[0, 0])
      (True, -4.0)
    """
    limit, costs = _limit(target, memory), Costs()
    jitted = _jitted(step, args, donate_argnums) if callable(step) else step
    lower = functools.partial(
        lowered_for, step, args, target, donate_argnums, usable=limit, may_recompute=False
    )
    with stages_shown("fit", is_shown=True) as stages:
        tried = _search(lower, limit, costs, stages)
    fitting = [(attempt, cost) for attempt, cost in tried if cost.fits]
    if not fitting:
        attempt, cost = min(tried, key=lambda pair: pair[1].peak_bytes)
        raise DoesNotFitError(room.explain(args, cost, attempt.gradients, limit))
    attempt, cost = min(fitting, key=lambda pair: pair[1].seconds or 0)
    return FittedStep(jitted, Request(attempt.budget, costs), cost, attempt.plans)
