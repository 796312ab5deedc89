"""Equations that can run on any block of rows and keys.

A program is plain data. Layers that are alike give equal programs, which JAX then lowers once.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jmp_scale._jaxpr.picks import Pick
from jmp_scale._jaxpr.slices import reachable
from jmp_scale._jaxpr.walk import Aval, Value, aval_of
from jmp_scale._kernels.tiles import Shape, Tile, Tiling
from jmp_scale._matmul import scaled
from jmp_scale._matmul.ops.bilinear import Forward
from jmp_scale._matmul.spec import Spec


@dataclasses.dataclass(frozen=True)
class Input:
    position: int


@dataclasses.dataclass(frozen=True)
class Scalar:
    bits: bytes  # As numbers, 0.0 would equal -0.0, and NaN would equal nothing.

    @classmethod
    def of(cls, literal: core.Literal) -> "Scalar":
        return cls(np.asarray(literal.val, aval_of(literal).dtype).tobytes())

    def value(self, aval: Aval) -> np.generic:
        return np.frombuffer(self.bits, aval.dtype)[0]


Op = core.Primitive | Spec | Pick | Input | Scalar
Params = tuple[tuple[str, Value], ...]


@dataclasses.dataclass(frozen=True)
class Node:
    """One equation. `args` are positions of nodes, and `aval` is the type of the whole result."""

    op: Op
    params: Params
    args: tuple[int, ...]
    aval: Aval
    tiling: Tiling

    @property
    def name(self) -> str:
        return self.op.name if isinstance(self.op, core.Primitive) else ""

    @property
    def dimension_numbers(self) -> lax.DotDimensionNumbers:
        """The dimension numbers of a node that is a matmul."""
        op = self.op.op if isinstance(self.op, Spec) else None
        params: Params = op.params if isinstance(op, Forward) else self.params
        return dict(params)["dimension_numbers"]

    def shape(self, tile: Tile) -> tuple[int, ...]:
        shape = list(self.aval.shape)
        for axis, span in zip(self.tiling, tile, strict=True):
            if axis:
                shape[axis.index] = axis.multiple(self.aval.shape) * span.length
        return tuple(shape)


@dataclasses.dataclass(frozen=True)
class Program:
    """Nodes, each of which reads only earlier ones, and the positions of the results."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, Input)]

    def __call__(self, tile: Tile, inputs: Sequence[Value]) -> list[Value]:
        values = self.run(tile, inputs, self.outputs)
        return [values[i] for i in self.outputs]

    def needed(self, targets: Sequence[int], known: Sequence[int] = ()) -> list[int]:
        """The nodes that must run to give the `targets`, if the `known` ones are given."""
        sources = lambda i: () if i in known else self.nodes[i].args
        return sorted(reachable(targets, sources).difference(known))

    def run(
        self,
        tile: Tile,
        inputs: Sequence[Value],
        targets: Sequence[int],
        known: Mapping[int, Value] | None = None,
    ) -> dict[int, Value]:
        """The blocks of the `targets`, and of all that they need, from the blocks of the inputs."""
        values = dict(known or {})
        for i in self.needed(targets, list(values)):
            node = self.nodes[i]
            if isinstance(node.op, Input):
                values[i] = inputs[node.op.position]
            else:
                values[i] = run_node(node, tile, [values[j] for j in node.args])
        return values


def resized(
    name: str, params: Mapping[str, Value], shape: Shape, cut: Sequence[int], args: Sequence[Value]
) -> dict[str, Value]:
    """The parameters that change for a result of this `shape`, which is `cut` along some axes."""
    changes = {key: shape for key in ("shape", "new_sizes") if key in params}
    if name == "slice":
        for key, bounds in (("start_indices", [0] * len(shape)), ("limit_indices", shape)):
            changes[key] = tuple(bounds[i] if i in cut else n for i, n in enumerate(params[key]))
    if name == "gather":
        changes["slice_sizes"] = tuple(map(min, params["slice_sizes"], args[0].shape))
    return changes


def _for_this_mesh(params: Params) -> Params:
    """A region that was written on explicit axes runs on automatic ones, and names no sharding."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or not mesh.auto_axes:
        return params
    is_explicit = lambda x: isinstance(x, jax.NamedSharding) and x.mesh.explicit_axes
    return tuple((key, None if is_explicit(value) else value) for key, value in params)


def run_node(node: Node, tile: Tile, args: list[Value]) -> Value:
    op, params, shape = node.op, dict(_for_this_mesh(node.params)), node.shape(tile)
    if isinstance(op, Scalar):
        return op.value(node.aval)
    if isinstance(op, Spec):
        if isinstance(op.op, Forward):
            op = dataclasses.replace(op, op=Forward(op.op.primitive, _for_this_mesh(op.op.params)))
        return scaled.multiply(op, *args).astype(node.aval.dtype)
    if isinstance(op, Pick):
        return op(args[0], args[1]).reshape(shape)
    assert isinstance(op, core.Primitive)
    if op.name == "pvary":  # A block may already vary where the whole did not.
        varying = jax.typeof(args[0]).manual_axis_type.varying
        missing = tuple(name for name in params["axes"] if name not in varying)
        return op.bind(*args, **params | {"axes": missing}) if missing else args[0]
    cut = [axis.index for axis in node.tiling if axis]
    result = op.bind(*args, **params | resized(op.name, params, shape, cut, args))
    for axis, span in zip(node.tiling, tile, strict=True):
        if op.name == "iota" and axis and axis.index == params["dimension"]:
            start = span.start + (axis.window.start if axis.window else 0)
            result = (result.astype("int32") + start).astype(result.dtype)
    return result
