"""What is saved differently on several devices, where the weights and the layers' work are split.

The residual stream often is not, so it is a larger share of the memory. And a weight that is cast
again must also be gathered again.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.meshes import device_count, mesh_of
from jmp_scale._jaxpr.slices import Dataflow, free_variables
from jmp_scale._jaxpr.walk import Eqn, Var, aval_of, is_var, size
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._memory.residuals import is_mean_square

_LEAST_STREAM = 2**22
_PRODUCTS = p.MOVES | p.names("mul div square integer_pow sqrt rsqrt")


def _devices(variables: Sequence[Var]) -> int:
    return device_count(mesh_of(list(map(aval_of, variables))))


def kept_gathered(eqns: Sequence[Eqn], weights: set[Var]) -> set[Var]:
    """The weights that are small beside what one device holds of their layers' activations."""
    flow, found = Dataflow(eqns), set()
    is_moved = lambda v: v in weights or walk.kind(flow.producers[v]) in p.MOVES
    for weight in weights:
        for eqn in flow.after([weight], is_moved):
            if eqn.primitive is not matmul_p:
                continue
            arrays = [v for v in (*eqn.invars, *eqn.outvars) if is_var(v)]
            activations = (sum(map(size, arrays)) - size(weight)) / _devices(arrays)
            if _devices(arrays) > 1 and 4 * size(weight) <= activations:
                found.add(weight)
    return found


def _keeps_relative_error(flow: Dataflow, eqn: Eqn, stream: Var) -> bool:
    """Whether an equation cannot cancel the stream against anything more exact than bfloat16."""
    name = walk.kind(eqn)
    if name == "reduce_sum":
        return is_mean_square(eqn, flow.producers)
    if name != "add":
        return name in _PRODUCTS
    if size(eqn.outvars[0]) < size(stream):  # A norm's epsilon.
        return True
    sources = free_variables(flow.before(eqn.invars), eqn.invars)
    is_exact = lambda v: v is not stream and aval_of(v).dtype.itemsize > 2
    return all(map(is_var, eqn.invars)) and not any(map(is_exact, sources))


def rounded_streams(inputs: Sequence[Var], recomputed: Sequence[Eqn]) -> set[Var]:
    """The float32 inputs of a layer that are saved in bfloat16.

    The backward pass may only scale such an input, as an RMS norm does, and add layers' results to
    it. It then errs no more than it does by reading those results.
    """
    flow, found = Dataflow(recomputed), set()
    for var in inputs:
        if aval_of(var).dtype != jnp.float32 or size(var) < _LEAST_STREAM or _devices([var]) == 1:
            continue
        readers = flow.after([var], lambda _: True)
        is_normed = any(walk.kind(eqn) == "rsqrt" for eqn in readers)
        if is_normed and all(_keeps_relative_error(flow, eqn, var) for eqn in readers):
            found.add(var)
    return found
