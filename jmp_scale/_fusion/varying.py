"""Along which axes a node's values may differ. Along the others, one place stands for all."""

import math
from collections.abc import Container, Sequence

from jmp_scale._fusion.program import Node, Program
from jmp_scale._jaxpr import primitives as p

Varying = tuple[bool, ...]


def reshaped(varying: Varying, old: Sequence[int], new: Sequence[int]) -> Varying:
    strides = lambda shape, i: (math.prod(shape[i + 1 :]), math.prod(shape[i:]))
    spans = [strides(old, i) for i, varies in enumerate(varying) if varies]
    is_apart = lambda a, b: a[0] % b[1] == 0 or b[0] % a[1] == 0
    return tuple(
        n > 1 and not all(is_apart(span, strides(new, i)) for span in spans)
        for i, n in enumerate(new)
    )


def through(node: Node, source: Node, varying: Varying) -> Varying:
    """The axes of a node along which it may differ because one of its operands does."""
    params, shape = dict(node.params), node.aval.shape
    if not varying and node.name in p.ELEMENTWISE:
        return (False,) * len(shape)
    if node.name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], varying, strict=True))
        return tuple(placed.get(i, False) for i in range(len(shape)))
    if node.name == "transpose":
        return tuple(varying[i] for i in params["permutation"])
    if node.name == "squeeze" or (node.name == "reshape" and params["dimensions"] is None):
        return reshaped(varying, source.aval.shape, shape)
    if node.name in p.ELEMENTWISE or node.name == "slice":
        return tuple(varies and n > 1 for varies, n in zip(varying, shape, strict=True))
    return tuple(n > 1 for n in shape)


def of_node(program: Program, target: int, constant: Container[int] = ()) -> Varying:
    """The axes along which a node may differ, if the `constant` nodes do along none."""
    found: dict[int, Varying] = {}
    for i in program.needed([target]):
        node, shape = program.nodes[i], program.nodes[i].aval.shape
        if i in constant:
            found[i] = (False,) * len(shape)
        elif node.name == "iota":
            along = dict(node.params)["dimension"]
            found[i] = tuple(axis == along and n > 1 for axis, n in enumerate(shape))
        elif node.args:
            each = (through(node, program.nodes[j], found[j]) for j in node.args)
            found[i] = tuple(map(any, zip(*each, strict=True)))
        else:
            found[i] = tuple(n > 1 for n in shape)
    return found[target]
