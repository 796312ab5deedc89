"""Picking one element of each row, as a loss picks its label, with a derivative that fuses.

The transpose of a gather is a scatter, which fuses with nothing: the cotangent of all the logits
would be written in float32, updated, and read again to be rounded. A sum under a mask picks the
same element, and its transpose is a select.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr.patterns import Producers, counted_axis, produced_by
from jmp_scale._jaxpr.primitives import GATHER
from jmp_scale._jaxpr.walk import Aval, Eqn, Value, aval_of


@dataclasses.dataclass(frozen=True)
class Pick:
    """A gather that takes one element along `axis` for each position on the other axes, in order.

    Attributes:
      axis: The operand's axis.
      column: Which column of the indices holds the labels.
      fill: What an index out of range gives, or None if it is clipped.
    """

    axis: int
    column: int
    fill: float | None

    def __call__(self, rows: Value, indices: Value) -> Value:
        """The picked elements, in the shape of `rows` without the axis."""
        shape = list(rows.shape)
        length = shape.pop(self.axis)
        labels = indices[..., self.column].reshape(shape).astype(jnp.int32)
        clipped = jnp.clip(labels, 0, length - 1)
        line = [length if i == self.axis else 1 for i in range(rows.ndim)]
        places = lax.broadcasted_iota(jnp.int32, line, self.axis)
        picked = jnp.where(places == jnp.expand_dims(clipped, self.axis), rows, 0).sum(self.axis)
        return picked if self.fill is None else jnp.where(labels == clipped, picked, self.fill)


def _layout(aval: Aval, stop: int | None = None) -> list[object]:
    """How the axes before `stop` that are longer than 1 are sharded."""
    return [aval.sharding.spec[i] for i, n in enumerate(aval.shape[:stop]) if n > 1]


def find(eqn: Eqn, producers: Producers) -> Pick | None:
    """Recognises `take_along_axis(x, labels, axis)` and `x[arange(n), labels]`."""
    if eqn.primitive.name != GATHER or any(n != 1 for n in eqn.params["slice_sizes"]):
        return None
    numbers = eqn.params["dimension_numbers"]
    rows, indices, result = map(aval_of, (*eqn.invars, *eqn.outvars))
    if not jnp.issubdtype(rows.dtype, jnp.floating) or not all(
        isinstance(n, int) for n in rows.shape
    ):
        return None
    # For each axis of the operand, the axis of the indices that runs along it.
    along = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    joined = produced_by(producers, eqn.invars[1], "concatenate")
    if joined and len(joined.invars) == len(numbers.start_index_map) > 1:
        counted = zip(numbers.start_index_map, joined.invars, strict=True)
        along |= {i: n for i, v in counted if (n := counted_axis(v, producers)) is not None}
    free = [i for i in numbers.start_index_map if i not in along and rows.shape[i] > 1]
    if len(free) != 1:
        return None
    others = [i for i, n in enumerate(rows.shape) if i != free[0] and n > 1]
    in_order = [along.get(i) for i in others] == [
        i for i, n in enumerate(indices.shape[:-1]) if n > 1
    ]
    if not others or not in_order or any(rows.shape[i] != indices.shape[along[i]] for i in others):
        return None
    # With explicit sharding, the sum has the gather's type only if all three are laid out alike.
    layout = [rows.sharding.spec[i] for i in others]
    if rows.sharding.spec[free[0]] or not layout == _layout(indices, -1) == _layout(result):
        return None
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = eqn.params["fill_value"] if fills else None
    # One NaN stands for all, so that equal picks compare equal.
    return Pick(free[0], numbers.start_index_map.index(free[0]), jnp.nan if fill != fill else fill)
