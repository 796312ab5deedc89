"""Running a model on a few examples at a time, where it treats each of them by itself.

The gradient of a loss that sums over the examples is computed with its value, tile by tile, so
nothing is computed twice. The backward pass only multiplies it by the cotangent.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Sequence

import jax

from jmp_scale._fusion import axes
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.graph import Graph, graph_of
from jmp_scale._fusion.program import resized
from jmp_scale._jaxpr import derivatives, picks, primitives as p, walk
from jmp_scale._jaxpr.replay import Env, as_if, bind
from jmp_scale._jaxpr.slices import free_variables
from jmp_scale._jaxpr.walk import Atom, Aval, Eqn, Jaxpr, Value, Var, aval_of, is_var, opened
from jmp_scale._kernels.blocks import Group, over_blocks
from jmp_scale._kernels.tiles import Axis, Tiling
from jmp_scale._matmul.primitive import holds_matmul

_WINDOWS = p.names("reduce_window_sum reduce_window_max reduce_window_min")


def _is_relu(eqn: Eqn) -> bool:
    bodies = walk.bodies(eqn) if walk.kind(eqn) == p.CUSTOM_JVP else ()
    return any(walk.is_from_jax(x) and x.debug_info.func_name == "relu" for x in bodies)


def _own_axis(eqn: Eqn, operand: int, axis: Axis) -> Axis | None:
    """Where the examples are in the results of an operation that attention and losses lack."""
    name, params, i = walk.kind(eqn), eqn.params, axis.index
    if name == p.CONVOLUTION:
        numbers = params["dimension_numbers"]
        is_batch = (operand, i, params["batch_group_count"]) == (0, numbers.lhs_spec[0], 1)
        return axis.at(numbers.out_spec[0]) if is_batch else None
    if name in _WINDOWS:
        steps = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        return (
            axis if {params[x][i] for x in steps} == {1} and not any(params["padding"][i]) else None
        )
    is_kept = (
        _is_relu(eqn)
        or (name == "pad" and not any(params["padding_config"][i]))
        or (name in ("split", "cumsum") and params["axis"] != i)
    )
    return axis if is_kept else None


@dataclasses.dataclass(frozen=True)
class Examples:
    """A function in three parts, of which the middle one can run on any of its examples.

    Attributes:
      graph: The function.
      count: The number of examples.
      before: What does not depend on them.
      eqns: The middle part.
      after: What depends on sums over them.
      inputs: The middle part's operands, each with the axis of the examples if it has one.
      outputs: Its results, likewise. Those with no such axis are sums.
      found: The axis of each value in it.
      operands: For each of its equations, which of the `inputs` each operand is, if it is one.
    """

    graph: Graph
    count: int
    before: list[Eqn]
    eqns: list[Eqn]
    after: list[Eqn]
    inputs: list[tuple[Atom, Axis | None]]
    outputs: list[tuple[Var, Axis | None]]
    found: dict[Var, Axis | None]
    operands: dict[Eqn, list[int | None]]

    def _tile_type(self, atom: Atom, axis: Axis | None, tiles: int) -> Aval:
        shape = list(aval_of(atom).shape)
        if axis:
            shape[axis.index] //= tiles
        return aval_of(atom).update(shape=tuple(shape))

    def tile(self, tiles: int) -> Jaxpr:
        """The middle part for one of so many tiles."""

        def middle(*given: Value) -> list[Value]:
            env = Env()
            for eqn in self.eqns:
                pairs = zip(eqn.invars, self.operands[eqn], strict=True)
                args = [env.read([v])[0] if i is None else given[i] for v, i in pairs]
                axis = self.found[eqn.outvars[0]]
                shape = self._tile_type(eqn.outvars[0], axis, tiles).shape
                pick = picks.find(eqn, self.graph.producers)
                with as_if(eqn):
                    if pick or _is_relu(eqn):
                        results = [pick(*args).reshape(shape) if pick else jax.nn.relu(*args)]
                    else:
                        cut = [axis.index] if axis else []
                        results = bind(
                            eqn, args, **resized(eqn.primitive.name, eqn.params, shape, cut, args)
                        )
                env.write(eqn.outvars, results)
            return env.read(v for v, _ in self.outputs)

        return jax.make_jaxpr(middle)(*(self._tile_type(*x, tiles) for x in self.inputs))

    def run(self, env: Env, tile: Callable[..., list[Value]], tiles: int) -> list[Value]:
        """The function's results, from its inputs in `env` and a function that runs one tile."""
        env.run(self.before)
        needed = free_variables(
            self.graph.before(self.graph.outvars[:1], self.found), self.graph.outvars[:1]
        )
        losses = (
            v in needed and walk.is_float(v) and not aval_of(v).shape for v, _ in self.outputs
        )
        total = next((i for i, is_loss in enumerate(losses) if is_loss), None)
        tiling = lambda axis: Tiling(axis and dataclasses.replace(axis, length=tiles))
        inputs, outputs = ([tiling(axis) for _, axis in x] for x in (self.inputs, self.outputs))
        results = _in_tiles(
            tile, env.read(v for v, _ in self.inputs), inputs, outputs, tiles, total
        )
        env.update(
            (v, x.astype(aval_of(v).dtype)) for (v, _), x in zip(self.outputs, results, strict=True)
        )
        env.run(self.after)
        return env.read(self.graph.outvars)


def _in_tiles(
    tile: Callable[..., list[Value]],
    args: Sequence[Value],
    inputs: Sequence[Tiling],
    outputs: Sequence[Tiling],
    tiles: int,
    total: int | None,
) -> list[Value]:
    """Runs each tile. The gradient of the result at `total` is computed at once."""

    def over(
        fun: Callable[..., list[Value]], tilings: Sequence[Tiling], *values: Value
    ) -> list[Value]:
        group = Group(0, 1, tiles, range(0))
        return over_blocks(lambda _, parts: fun(*parts), [group], list(values), inputs, tilings)

    recomputing = functools.partial(over, jax.checkpoint(tile), outputs)
    if total is None:
        return recomputing(*args)

    def rule(values: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        live = derivatives.nonzero(tangents)

        def with_loss(*parts: Value) -> tuple[Value, list[Value]]:
            results = tile(*parts)
            return results[total], results

        def both(*parts: Value) -> list[Value]:
            loss, chosen = derivatives.restrict(with_loss, parts, live)
            grads, results = jax.grad(loss, has_aux=True)(chosen)
            return [*results, *(grads[i] for i in live)]

        found = over(both, [*outputs, *(inputs[i] for i in live)], *values)
        results, grads = found[: len(outputs)], found[len(outputs) :]
        terms = ((g * t.astype(g.dtype)).sum() for g, t in zip(grads, live.values(), strict=True))
        # If another result is differentiated too, its part of the gradient is computed again.
        changes = derivatives.jvp(recomputing, values, live)[1] if len(outputs) > 1 else [None]
        changes[total] = functools.reduce(operator.add, terms).astype(results[total].dtype)
        return results, changes

    call = jax.custom_jvp(functools.partial(over, tile, outputs))
    call.defjvp(rule, symbolic_zeros=True)
    return call(*args)


def _step(
    graph: Graph, eqn: Eqn, known: dict[Var, Axis | None]
) -> tuple[Axis | None, list[Axis | None]]:
    """The axis of an equation's results, and that of each operand."""
    given = {i: axis for i, v in enumerate(eqn.invars) if is_var(v) and (axis := known.get(v))}
    first, pick = next(iter(given)), picks.find(eqn, graph.producers)
    own = _own_axis(eqn, first, given[first])
    if own and len(given) == 1:
        return own, [given.get(i) for i in range(len(eqn.invars))]
    if eqn.effects or len(eqn.outvars) > 1:
        raise UnfusableError(axes.MIXED)
    result = axes.forward(eqn, first, given[first], pick)
    if result is None and walk.kind(eqn) == "reduce_sum" and walk.is_float(eqn.outvars[0]):
        return None, [given[first]]
    if result is None or result.length != given[first].length:
        raise UnfusableError(axes.MIXED)
    operands = [axes.backward(eqn, i, result, pick) for i in range(len(eqn.invars))]
    if any(operands[i] != axis for i, axis in given.items()):
        raise UnfusableError(axes.MIXED)
    return result, operands


def _split(graph: Graph, seeds: dict[Var, Axis | None], count: int) -> Examples:
    found, late = dict(seeds), set[Var]()
    before, eqns, after = list[Eqn](), list[Eqn](), list[Eqn]()
    inputs: dict[tuple[Var, Axis | None], int] = {}
    operands: dict[Eqn, list[int | None]] = {}
    for eqn in graph.order:
        read = list(filter(is_var, eqn.invars))
        try:
            if any(v in late or (v in found and not found[v]) for v in read):
                raise UnfusableError(axes.MIXED)
            if not any(v in found for v in read):
                before.append(eqn)
                continue
            axis, needs = _step(graph, eqn, found)
            if axis and aval_of(eqn.outvars[0]).sharding.spec[axis.index]:
                raise UnfusableError("its examples are sharded")
        except UnfusableError:
            after.append(eqn)
            late.update(eqn.outvars)
            continue
        operands[eqn] = []
        for var, need in zip(eqn.invars, needs, strict=True):
            if is_var(var) and (var in seeds or var not in found):
                operands[eqn].append(inputs.setdefault((var, need), len(inputs)))
            else:
                operands[eqn].append(None)
        found.update(dict.fromkeys(eqn.outvars, axis))
        eqns.append(eqn)
    read_later = free_variables(after, graph.outvars)
    outputs = [(v, found[v]) for v in read_later if v in found and v not in seeds]
    return Examples(graph, count, before, eqns, after, list(inputs), outputs, found, operands)


def find(jaxpr: Jaxpr, weights: Container[Var]) -> Examples | None:
    """The function in parts, if all its matmuls treat its first layer's examples one by one."""
    graph, inner = graph_of(jaxpr), opened(jaxpr)
    first = next(filter(holds_matmul, graph.order), None)
    if first is None or inner.effects or walk.kind(first) not in p.MATMULS:
        return None
    read = free_variables([*graph.before(first.invars), first])
    data = [v for v in read if v not in weights and aval_of(v).shape]
    for count in dict.fromkeys(aval_of(v).shape[0] for v in data):
        if isinstance(count, int) and count > 1:
            seeds = [v for v in data if aval_of(v).shape[0] == count]
            parts = _split(graph, dict.fromkeys(seeds, Axis(0, count)), count)
            if not any(map(holds_matmul, (*parts.before, *parts.after))):
                return parts
    return None
