"""Choosing the residuals: the forward values that the backward pass reads from memory.

The backward pass can recompute a value if that work fuses into the kernels that read it. Of all the
sets of residuals from which the rest follow, the smallest in bytes is a minimum cut of the dataflow
graph, between the values that cannot be recomputed and those that the backward pass needs.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.meshes import is_sharded_lookup
from jmp_scale._jaxpr.slices import free_variables, needed_for
from jmp_scale._jaxpr.walk import Atom, Eqn, Var, is_var, nbytes, size
from jmp_scale._matmul.primitive import by_operand, matmul_p
from jmp_scale._memory import masks
from jmp_scale._precision.recipes import Recipe, Role

# A value is not recomputed if that reads more bytes than this for each of its elements. Otherwise
# every layer would add up the whole residual stream again.
_MOST_BYTES_READ = 7
# Saving a value that a fusion would have kept in registers also costs its writing.
_WRITE_PENALTY = 1.25
# A smaller weight's narrow copy is saved, as a second cast would cost a kernel and save nothing.
_LARGE_WEIGHT = 2**20
_NARROW_LAYER, _LARGE_INPUT = 1024, 2**22
_UNLIMITED = 2**30  # SciPy's capacities are int32.

RECOMPUTED = "recomputed"  # The named scope of a kernel that a budget runs again.
_POOLS = p.names("reduce_window_sum reduce_window_max reduce_window_min cumsum")


class Keeping(NamedTuple):
    """The arguments of `autocast` that decide what is saved."""

    recipe: Recipe | None
    recompute: str
    keep: tuple[str, ...]


def is_recomputed(eqn: Eqn) -> bool:
    return RECOMPUTED in walk.scopes(eqn)


def _is_fusible(eqn: Eqn) -> bool:
    if walk.kind(eqn) not in (p.JIT, p.CUSTOM_JVP):
        return walk.kind(eqn) in p.FUSIBLE
    # A function with its own derivative rule is recomputed whole or not at all. That pays for
    # softmax, whose reductions fuse with the rest, and not for logsumexp, whose result is small.
    shrinks = sum(map(size, eqn.outvars)) < max(map(size, eqn.invars), default=0)
    allowed = frozenset() if shrinks else p.REDUCTIONS
    inside = (inner for body in walk.bodies(eqn) for inner in body.eqns)
    return all(_is_fusible(inner) or walk.kind(inner) in allowed for inner in inside)


def is_shareable(eqn: Eqn) -> bool:
    """Whether two such equations on the same operands should give one value, to save once."""
    return walk.kind(eqn) in p.MOVES or (walk.kind(eqn) == p.JIT and not eqn.effects)


def _input_of(eqn: Eqn) -> Atom:
    side = 1 if eqn.params["spec"].roles[0] == Role.WEIGHT else 0
    return by_operand(eqn.invars, eqn.params["scaled"])[side][0]


def _expanding(eqns: Sequence[Eqn], weights: set[Var]) -> set[Eqn]:
    """The matmuls whose results, added to those of others on the same input, exceed its size."""
    readers, weights = collections.defaultdict(list), set(weights)
    for eqn in eqns:
        if walk.kind(eqn) in p.MOVES and is_var(eqn.invars[0]) and eqn.invars[0] in weights:
            weights.update(eqn.outvars)
        if eqn.primitive is matmul_p and is_var(operand := _input_of(eqn)):
            readers[operand].append(eqn)
        elif walk.kind(eqn) in p.MATMULS and walk.aval_of(eqn.invars[0]).dtype.itemsize < 4:
            for operand in [v for v in eqn.invars[:2] if is_var(v) and v not in weights][:1]:
                readers[operand].append(eqn)
    grows = lambda var: sum(size(eqn.outvars[0]) for eqn in readers[var]) > size(var)
    return {eqn for var in filter(grows, readers) for eqn in readers[var]}


def _is_narrow_layer(eqn: Eqn) -> bool:
    """Whether a dense layer is so quick that writing its input again would be much of its time."""
    if eqn.primitive is not matmul_p:
        return False
    spec, x = eqn.params["spec"], _input_of(eqn)
    weight = by_operand(eqn.invars, eqn.params["scaled"])[spec.roles.index(Role.WEIGHT) % 2][0]
    if spec.recipe.scaled or walk.aval_of(weight).ndim > 3 or size(x) < _LARGE_INPUT:
        return False
    # With `rows x depth`, `depth x columns` and `rows x columns`, the sizes give all three.
    depth = math.sqrt(size(x) * size(weight) / max(size(eqn.outvars[0]), 1))
    return min(depth, size(weight) / depth) <= _NARROW_LAYER and size(weight) < size(x)


def _is_kept_by_name(eqn: Eqn, keeping: Keeping) -> bool:
    return walk.kind(eqn) == p.CHECKPOINT_NAME and walk.params(eqn)["name"] in keeping.keep


def _compares_floats(eqn: Eqn) -> bool:
    """Whether this is a comparison of floats, which is never recomputed.

    Another fusion may round differently, and then no element would equal its row's maximum.
    """
    is_comparison = walk.kind(eqn) in p.COMPARISONS
    return is_comparison and jnp.issubdtype(walk.aval_of(eqn.invars[0]).dtype, jnp.inexact)


def is_mean_square(eqn: Eqn, producers: Mapping[Var, Eqn]) -> bool:
    """Whether this sums squares along the last axis, as a normalization does.

    The backward pass reduces the same rows in any case. Where the sum is not saved, XLA reads them
    once in the forward pass, and not twice. The maxima of scaled matmuls prevent that.
    """
    if (
        walk.kind(eqn) != "reduce_sum"
        or not is_var(eqn.invars[0])
        or eqn.invars[0] not in producers
    ):
        return False
    is_last = tuple(eqn.params["axes"]) == (walk.aval_of(eqn.invars[0]).ndim - 1,)
    squared = producers[eqn.invars[0]]
    is_product = walk.kind(squared) == "mul" and squared.invars[0] is squared.invars[1]
    return is_last and (is_product or walk.kind(squared) in ("square", "integer_pow"))


def _saved_bytes(var: Var) -> float:
    return max(nbytes(var), 1) / (1 if masks.packed_axis(var) is None else 8)


def _recomputable(eqns: Sequence[Eqn], weights: set[Var], keeping: Keeping) -> list[Eqn]:
    matmuls = _expanding(eqns, weights) if keeping.recompute == "matmuls" else set()
    reads: dict[Var, dict[Var, float]] = {}  # The bytes of each stored value that a fusion reads.
    producers = {v: eqn for eqn in eqns for v in eqn.outvars}
    is_scaled = keeping.recipe is not None and keeping.recipe.scaled
    found, is_layer = [], any(map(is_recomputed, eqns))
    for eqn in eqns:
        inputs = list(filter(is_var, eqn.invars))
        # A scaled matmul also finds maxima, which are saved so that it rounds the same again.
        is_chosen = is_recomputed(eqn) and walk.kind(eqn) not in p.REDUCTIONS | p.COMPARISONS
        if is_chosen or (is_layer and walk.kind(eqn) in _POOLS):
            found.append(eqn)
            continue
        if eqn in matmuls or (is_mean_square(eqn, producers) and not is_scaled):
            found.append(eqn)
        if not _is_fusible(eqn) or _is_kept_by_name(eqn, keeping) or _compares_floats(eqn):
            continue
        if is_sharded_lookup(eqn):  # Its table would be gathered again.
            continue
        elements = max(map(size, eqn.outvars), default=0)
        read: dict[Var, float] = {}
        for var in inputs:
            share = min(1, elements / max(size(var), 1))  # Slices and gathers read only a part.
            for stored, count in reads.get(var, {var: _saved_bytes(var)}).items():
                read[stored] = max(read.get(stored, 0), count * share)
        if sum(read.values()) <= _MOST_BYTES_READ * elements or len(inputs) < 2 or is_layer:
            reads.update(dict.fromkeys(eqn.outvars, read))
            found.append(eqn)
    return found


def _saves_weights(keeping: Keeping, is_in_loop: bool) -> bool:
    """Whether the weights' narrow copies are saved, and not cast again from float32.

    A one-byte copy that serves both passes costs less than reading the float32 weight again. In a
    loop it costs more, as it is copied into a stack and out of it.
    """
    quantizer = keeping.recipe.forward.operands[Role.WEIGHT] if keeping.recipe else None
    is_shared = quantizer is not None and quantizer.bytes == 1 and quantizer.group == "tensor"
    return is_shared and not is_in_loop and keeping.recompute != "matmuls"


def choose(
    eqns: Sequence[Eqn],
    needed: Sequence[Var],
    weights: set[Var],
    keeping: Keeping,
    is_in_loop: bool,
) -> list[Var]:
    """The values to save, from which the backward pass can get all that are `needed`.

    Args:
      eqns: The forward pass, with jitted calls inlined.
      needed: What the derivative reads of it.
      weights: Inputs that stay in memory in any case.
      keeping: What the user asked for.
      is_in_loop: Whether the equations are the body of a loop or a checkpoint.
    """
    recomputed = needed_for(_recomputable(eqns, weights, keeping), needed)
    sources = free_variables(recomputed, needed)
    is_kernel = lambda eqn: not _is_fusible(eqn) and walk.kind(eqn) not in p.REDUCTIONS
    written = {*sources, *(v for e in filter(is_kernel, eqns) for v in e.invars if is_var(v))}
    is_layer = any(map(is_recomputed, eqns))
    recast = () if _saves_weights(keeping, is_in_loop or is_layer) else weights
    free = {v for v in recast if nbytes(v) >= _LARGE_WEIGHT or is_layer}
    free.update(v for e in eqns if walk.kind(e) == p.EXPAND for v in filter(is_var, e.invars))
    free.update(eqn.outvars[0] for eqn in eqns if _is_kept_by_name(eqn, keeping))
    if keeping.recompute == "elementwise" and not is_in_loop and not is_layer:
        free.update(filter(is_var, map(_input_of, filter(_is_narrow_layer, eqns))))
    costs = {
        v: 0 if v in free else _saved_bytes(v) * (1 if v in written else _WRITE_PENALTY)
        for v in (*sources, *(v for eqn in recomputed for v in eqn.outvars))
    }
    edges = [(a, b) for eqn in recomputed for a in eqn.invars if is_var(a) for b in eqn.outvars]
    return _minimum_cut(costs, edges, sources, needed)


def _minimum_cut(
    costs: Mapping[Var, float],
    edges: Sequence[tuple[Var, Var]],
    sources: Sequence[Var],
    sinks: Sequence[Var],
) -> list[Var]:
    """The cheapest variables that meet every path. Of equal sets, the one nearest to the sinks."""
    from scipy.sparse import csgraph, csr_array  # It takes long to import.

    if not sources:
        return []
    # Each variable is two nodes, joined by its cost. Node 0 is the source, and node 1 the sink.
    node = {v: 2 + 2 * i for i, v in enumerate(costs)}
    unit = max(2 * sum(costs.values()) / _UNLIMITED, 0.25)
    capacity = {(node[v], node[v] + 1): math.ceil(cost / unit) for v, cost in costs.items()}
    capacity |= {(node[a] + 1, node[b]): _UNLIMITED for a, b in edges}
    capacity |= {(0, node[v]): _UNLIMITED for v in sources}
    capacity |= {(node[v] + 1, 1): _UNLIMITED for v in sinks}
    values, pairs = np.array([*capacity.values()], np.int32), np.array([*capacity], np.int32)
    graph = csr_array((values, tuple(pairs.T)), shape=(2 + 2 * len(node),) * 2)
    residual_graph = (graph - csgraph.maximum_flow(graph, 0, 1).flow) > 0
    sink_side = set(
        csgraph.breadth_first_order(residual_graph.T, 1, return_predecessors=False).tolist()
    )
    return [v for v, i in node.items() if i + 1 in sink_side and i not in sink_side]
