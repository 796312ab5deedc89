"""The masks and biases that a region's scores meet, as arrays in a kernel's layout."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._fusion import varying
from jmp_scale._fusion.layouts import Arrangement
from jmp_scale._fusion.program import Program, Scalar, run_node
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.tiles import Span, Tile

_RESHAPES = {"broadcast_in_dim", "transpose", "reshape", "squeeze"}


@dataclasses.dataclass(frozen=True)
class Term:
    """A node, as the scores meet it.

    Attributes:
      route: The node, and those through which it goes until it is beside the scores.
      layout: The layout of the last of them.
      varies: Whether it may differ along the batch, the heads, the queries and the keys.
    """

    route: tuple[int, ...]
    layout: Arrangement
    varies: varying.Varying

    @classmethod
    def of(
        cls,
        program: Program,
        route: Sequence[int],
        layout: Arrangement,
        constant: Sequence[int] = (),
    ) -> "Term":
        nodes, varies = program.nodes, varying.of_node(program, route[0], constant)
        for source, node in itertools.pairwise(route):
            varies = varying.through(nodes[node], nodes[source], varies)
        shape = [nodes[route[-1]].aval.shape[i] for i in layout.order]
        moved = tuple(varies[i] for i in layout.order)
        return cls(tuple(route), layout, varying.reshaped(moved, shape, layout.shape))

    def value(
        self, program: Program, inputs: Sequence[Value], known: Mapping[int, Value] | None = None
    ) -> jax.Array:
        """Has one place on each axis along which it does not differ. XLA computes no more."""
        tile = Tile(*(Span(0, n) for n in self.layout.shape[2:]))
        x = program.run(tile, inputs, self.route[:1], known)[self.route[0]]
        for node in (program.nodes[i] for i in self.route[1:]):
            is_moved = node.name in _RESHAPES
            x = run_node(node, tile, [x]) if is_moved else jnp.broadcast_to(x, node.shape(tile))
        kept = tuple(slice(None if varies else 1) for varies in self.varies)
        return self.layout.apply(jnp.asarray(x))[kept]


def _is_flag(program: Program, position: int) -> bool:
    """Whether a node holds booleans, perhaps as the numbers 0 and 1."""
    node = program.nodes[position]
    if node.aval.dtype == np.bool_:
        return True
    is_moved = node.name in _RESHAPES or node.name == "convert_element_type"
    return is_moved and _is_flag(program, node.args[0])


def _is_zero(program: Program, position: int) -> bool:
    node = program.nodes[position]
    if node.name in ("broadcast_in_dim", "convert_element_type"):
        return _is_zero(program, node.args[0])
    return isinstance(node.op, Scalar) and not node.op.value(node.aval)


def _causes(program: Program, position: int, wanted: bool) -> list[tuple[int, bool]]:
    """Operands, each with a truth, that all hold exactly where the node's truth is `wanted`."""
    node = program.nodes[position]
    name, args, is_boolean = node.name, node.args, node.aval.dtype == np.bool_
    if name in _RESHAPES:
        return [(args[0], wanted)]
    if name == "convert_element_type" and (is_boolean or _is_flag(program, args[0])):
        return [(args[0], wanted)]
    if name in ("ne", "eq") and _is_zero(program, args[1]):
        return [(args[0], wanted == (name == "ne"))]
    if name == "gt" and _is_zero(program, args[1]) and _is_flag(program, args[0]):
        return [(args[0], wanted)]
    if is_boolean and name == "not":
        return [(args[0], not wanted)]
    if is_boolean and name == ("and" if wanted else "or"):
        return [(arg, wanted) for arg in args]
    return []


def conditions(
    program: Program, route: tuple[int, ...], wanted: bool
) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Splits a mask into the parts that must all hold: the route of each, and its truth."""
    causes = _causes(program, route[0], wanted)
    if not causes:
        yield route, wanted
    for node, truth in causes:
        yield from conditions(program, (node, *route), truth)
