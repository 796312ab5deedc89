"""Saying what takes a step's memory, and which settings would make room."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import optax

from jmp_scale._common import nnx
from jmp_scale._common.report import byte_size, table
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling.lookup import instances, is_guard
from jmp_scale._scaling.state import LossScaleState
from jmp_scale._targets.report import Estimate


def _leaves(tree: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if hasattr(x, "shape") and hasattr(x, "dtype")]


def _elements(leaf: jax.Array) -> int:
    """How many one device holds."""
    sharding = getattr(leaf, "sharding", None)
    is_split = isinstance(sharding, jax.NamedSharding)
    return math.prod(sharding.shard_shape(leaf.shape) if is_split else leaf.shape)  # type: ignore[union-attr]


def _bytes(tree: PyTree) -> int:
    return sum(_elements(x) * x.dtype.itemsize for x in _leaves(tree))


def _float32_count(tree: PyTree) -> int:
    return sum(_elements(x) for x in _leaves(tree) if x.dtype == jnp.float32)


def _is_state(node: object) -> bool:
    is_optax = isinstance(node, tuple) and type(node).__module__.startswith("optax.")
    is_nnx = nnx.is_node(node) and isinstance(node, nnx.loaded().Optimizer)
    return is_guard(node) or is_optax or is_nnx


def _settings(states: PyTree, weights: PyTree, is_trained: bool) -> Iterator[tuple[str, int]]:
    """Each setting that would make room, with the bytes that it saves."""
    moments = _float32_count([(x.mu, x.nu) for x in instances(states, optax.ScaleByAdamState)])
    # An 8-bit moment takes an eighth of a byte more, for its group's exponent.
    yield "with_loss_scale(moment_bits=8)", int(2.875 * moments)
    masters = _float32_count([x.master for x in instances(states, LossScaleState)])
    yield "with_loss_scale(master_bits=24)", 3 * masters
    if is_trained:  # A weight and its gradient go from 4 and 4 bytes to 3 and 2.
        yield "bfloat16 parameters with master_bits=24", 3 * _float32_count(weights)


def explain(args: Sequence[object], cost: Estimate, gradients: int, limit: int) -> str:
    """The message for a step whose smallest plan, which costs so much, is over the limit."""
    nodes = jax.tree.leaves(args, is_leaf=_is_state)
    states = list(filter(_is_state, nodes))
    others = _leaves([x for x in nodes if not _is_state(x)])
    # Integers are a batch's tokens, unless they are single bytes of quantized weights.
    weights = [x for x in others if jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize == 1]
    temporary = cost.temporary_bytes or 0
    copies = max(cost.peak_bytes - temporary - _bytes(args), 0)
    parts = {
        "parameters, and other floating-point arguments": _bytes(weights),
        "optimizer state": _bytes(states),
        "gradients": min(gradients, temporary + copies),
    }
    parts["activations, and the rest"] = max(cost.peak_bytes - sum(parts.values()), 0)
    savings = dict(_settings(states, weights, 2 * gradients >= _bytes(weights)))
    if states and copies > _bytes(states) / 2:
        parts["activations, and the rest"] = max(parts["activations, and the rest"] - copies, 0)
        parts["results that reuse no argument"] = savings["donate_argnums"] = copies
    savings["half the batch, or two micro-batches"] = parts["activations, and the rest"] // 2
    sized = lambda found: [(name, byte_size(count)) for name, count in found.items() if count]
    lines = [
        f"The step does not fit in {byte_size(limit)} on {cost.target}. The smallest peak that was "
        f"reached is {byte_size(cost.peak_bytes)}.",
        table(("what takes it", "size"), [(name, byte_size(n)) for name, n in parts.items()]),
        table(("what would make room", "saves about"), sized(savings)),
    ]
    if not gradients:
        lines.append("The step differentiates no autocast function, so fit had no plan to change.")
    return "\n\n".join(lines)
