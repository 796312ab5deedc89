"""Following the rows and the keys of a matrix through the arrays that are made from it."""

import dataclasses
import math

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.picks import Pick
from jmp_scale._jaxpr.walk import Eqn, aval_of
from jmp_scale._kernels.tiles import Axis, Shape, Tiling
from jmp_scale._matmul.ops import dot

MIXED = "it mixes its rows"
_LOOKUP = "it goes through gather"


class UnfusableError(Exception):
    """A region cannot be fused. The message says why, and is shown in the plan."""


def apart(tiling: Tiling) -> Tiling:
    if tiling.row and tiling.key and tiling.row.index == tiling.key.index:
        raise UnfusableError("a reshape merges its rows and keys")
    return tiling


def _reshaped(axis: Axis, old: Shape, new: Shape) -> Axis:
    after = math.prod(old[axis.index + 1 :])
    for index, length in enumerate(new):
        inner, left_over = divmod(axis.inner * after, math.prod(new[index + 1 :]))
        if axis.window:
            if (inner, left_over, length) == (axis.inner, 0, old[axis.index]):
                return axis.at(index)
        elif inner and not left_over and length % (inner * axis.length) == 0:
            return Axis(index, axis.length, inner)
    raise UnfusableError("a reshape splits its rows or keys")


def _kept_axes(eqn: Eqn, operand: int) -> dict[int, int]:
    """The result's axis for each of the operand's that it keeps whole."""
    name, params, shape = eqn.primitive.name, eqn.params, aval_of(eqn.invars[operand]).shape
    if name == "transpose":
        return {int(old): new for new, old in enumerate(params["permutation"])}
    if name in p.ALONG_AXES:
        kept = (i for i in range(len(shape)) if i not in params["axes"])
        return {old: new for new, old in enumerate(kept)}
    if name == p.DOT:
        _, batch = numbers = params["dimension_numbers"]
        free = [dot.free_axes(numbers, i, aval_of(v).ndim) for i, v in enumerate(eqn.invars)]
        first = len(batch[0]) + operand * len(free[0])
        pairs = (*enumerate(batch[operand]), *enumerate(free[operand], first))
        return {int(old): new for new, old in pairs}
    if name == "concatenate":
        return {i: i for i in range(len(shape)) if i != params["dimension"]}
    if name == "gather":
        return _looked_up_axes(eqn, operand)
    if name in p.ELEMENTWISE or name in ("broadcast_in_dim", "slice"):
        result = aval_of(eqn.outvars[0]).shape
        placed = enumerate(params.get("broadcast_dimensions", range(len(shape))))
        return {old: int(new) for old, new in placed if shape[old] == result[new]}
    raise UnfusableError(f"it goes through {params.get('name', name)}")


def _looked_up_axes(eqn: Eqn, operand: int) -> dict[int, int]:
    """A lookup's result has the axes of its indices but the last, and those of a table's slice."""
    numbers, rank = eqn.params["dimension_numbers"], aval_of(eqn.outvars[0]).ndim
    if numbers.operand_batching_dims:
        raise UnfusableError(_LOOKUP)
    if operand:
        return dict(enumerate(i for i in range(rank) if i not in numbers.offset_dims))
    shape, sizes = aval_of(eqn.invars[0]).shape, eqn.params["slice_sizes"]
    sliced = (i for i in range(len(shape)) if i not in numbers.collapsed_slice_dims)
    is_whole = lambda i: sizes[i] == shape[i] and i not in numbers.start_index_map
    return {i: new for i, new in zip(sliced, numbers.offset_dims, strict=True) if is_whole(i)}


def _as_reshape(eqn: Eqn, operand: int, pick: Pick | None) -> list[int] | None:
    """If the equation only drops an axis and reshapes, the operand's shape with 1 for that axis."""
    shape = list(aval_of(eqn.invars[operand]).shape)
    if pick:
        shape[-1 if operand else pick.axis] = 1
    is_reshape = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None
    return shape if pick or is_reshape or eqn.primitive.name == "squeeze" else None


def _sliced_range(eqn: Eqn, axis: Axis) -> range | None:
    """The part of the axis that a slice takes, unless that is all of it."""
    if eqn.primitive.name != "slice" or axis.index in _kept_axes(eqn, 0):
        return None
    if (eqn.params["strides"] or {axis.index: 1})[axis.index] != 1:
        raise UnfusableError("it is sliced with a stride")
    return range(eqn.params["start_indices"][axis.index], eqn.params["limit_indices"][axis.index])


def forward(eqn: Eqn, operand: int, axis: Axis, pick: Pick | None) -> Axis | None:
    """Where an operand's axis is in the result, or None if it is reduced."""
    shape = _as_reshape(eqn, operand, pick)
    if shape is not None:
        is_dropped = shape[axis.index] != aval_of(eqn.invars[operand]).shape[axis.index]
        return None if is_dropped else _reshaped(axis, shape, aval_of(eqn.outvars[0]).shape)
    cut = _sliced_range(eqn, axis)
    if cut is not None:
        if axis.multiple(aval_of(eqn.invars[0]).shape) > 1 or len(cut) < 2:
            raise UnfusableError("it is sliced")
        return Axis(axis.index, len(cut))
    if eqn.primitive.name == "gather" and axis.index not in _looked_up_axes(eqn, operand):
        raise UnfusableError(_LOOKUP)
    if eqn.primitive.name == "concatenate" and axis.index == eqn.params["dimension"]:
        return Axis(axis.index, aval_of(eqn.outvars[0]).shape[axis.index])
    index = _kept_axes(eqn, operand).get(axis.index)
    return None if index is None else axis.at(index)


def backward(eqn: Eqn, operand: int, axis: Axis, pick: Pick | None) -> Axis | None:
    """Where the result's axis is in an operand, or None if the operand is broadcast along it."""
    shape = _as_reshape(eqn, operand, pick)
    if shape is not None:
        return _reshaped(axis, aval_of(eqn.outvars[0]).shape, shape)
    cut = _sliced_range(eqn, axis)
    if cut is not None:
        window = cut[axis.window.start : axis.window.stop] if axis.window else cut
        return dataclasses.replace(axis, window=window)
    is_from = lambda operand: axis.index in _looked_up_axes(eqn, operand).values()
    if eqn.primitive.name == "gather" and not (is_from(0) or is_from(1)):
        raise UnfusableError(_LOOKUP)
    if eqn.primitive.name == "concatenate" and axis.index == eqn.params["dimension"]:
        raise UnfusableError("it is joined to another array")
    kept = _kept_axes(eqn, operand).items()
    return next((axis.at(old) for old, new in kept if new == axis.index), None)
