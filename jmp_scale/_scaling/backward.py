"""Running a backward pass so that a user's rule never sees the loss scale.

Most backward passes are linear in the loss's cotangent, so the scale passes through them unchanged.
A rule that clips, normalizes or adds noise is not, and must get what it would get in float32.
"""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scale._common.trees import is_inexact, widen
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.flat import CARRY, LINK, Flat, FlatValue, Path, Step
from jmp_scale._jaxpr.replay import Env, as_if, bind, scan_like, shard_map_like
from jmp_scale._jaxpr.slices import reachable
from jmp_scale._jaxpr.walk import Jaxpr, Value, is_float, is_var, opened
from jmp_scale._scaling.scales import times

# These are linear in all their operands together, so one that is a constant must be zero.
_SUMS = {*p.SUMS, "select_n", "concatenate", "pad", "dynamic_update_slice", "scatter-add"}
_PRODUCTS = {"mul", *p.MATMULS}
_NONLINEAR = (p.ELEMENTWISE | p.CHOICES | p.REDUCTIONS) - p.MOVES
_NONLINEAR -= {"reduce_sum", "reduce_precision"}
_NONLINEAR |= p.names(
    """cummax cummin cumprod reduce_prod bitcast_convert_type nextafter atan atan2 tan sinh cosh
    asinh debug_callback debug_print pure_callback io_callback pmax pmin"""
)
# Each result of these follows from one operand alone.
_SIDE_BY_SIDE = p.names("optimization_barrier psum psum_invariant pvary ppermute device_put")
_ENTERED = {p.JIT, p.CLOSED_CALL, p.REMAT, p.SCAN, p.COND, p.SHARD_MAP}


class _Backward:
    """A program in which each float that depends on the cotangent is held times the scale."""

    def __init__(self, jaxpr: Jaxpr, cotangents: int) -> None:
        self.flat = Flat(jaxpr)
        self.dependent = reachable(self.flat.inputs[:cotangents], self._results_of)
        read = (step for step in self.flat.steps if self.dependent.intersection(step.inputs))
        self.nonlinear = {step.path for step in read if not self._is_linear(step)}
        links = (step for step in self.flat.steps if step.name in (LINK, CARRY))
        shifted = {step.path for step in links if self._adds_a_constant(step)}
        self.changed = {path[:i] for path in self.nonlinear | shifted for i in range(len(path) + 1)}
        self.steps = {s.path: s for s in self.flat.steps if s.name not in (LINK, CARRY)}

    def _results_of(self, node: FlatValue) -> Iterator[FlatValue]:
        for step in self.flat.readers[node]:
            if step.name in _SIDE_BY_SIDE:
                yield from (y for x, y in zip(step.inputs, step.outputs, strict=True) if x is node)
            else:
                yield from step.outputs

    @property
    def has_float16(self) -> bool:
        """Whether a value has that dtype, or a matmul rounds its float32 operands to it."""
        specs = filter(None, (step.path[-1].params.get("spec") for step in self.flat.steps))
        recipes = filter(None, (getattr(spec, "recipe", None) for spec in specs))
        if any(product.element == "float16" for x in recipes for product in x.products):
            return True
        return any(getattr(x.atom.aval, "dtype", None) == jnp.float16 for x in self.flat.readers)

    def _is_zero(self, node: FlatValue) -> bool:
        atom = self.flat.source(node).atom
        return not is_var(atom) and not np.any(atom.val)  # type: ignore[union-attr]

    def _adds_a_constant(self, step: Step) -> bool:
        others = (x for x in step.inputs if x not in self.dependent and is_float(x.atom))
        return step.outputs[0] in self.dependent and not all(map(self._is_zero, others))

    def _is_linear(self, step: Step) -> bool:
        """What is not known, such as a kernel, is taken to be."""
        places = [i for i, x in enumerate(step.inputs) if x in self.dependent and is_float(x.atom)]
        if step.name in _SUMS:
            return not self._adds_a_constant(step)
        if step.name in _PRODUCTS:
            return len(places) == 1
        if step.name == "div":
            return places == [0]
        if step.name == "convert_element_type":
            return bool(places) and is_float(step.outputs[0].atom)
        if step.name in p.CUSTOM_RULES:
            return True  # Its body has steps of its own.
        return (bool(places) and step.name not in _NONLINEAR) or step.name in {
            LINK,
            CARRY,
            *_ENTERED,
        }

    def is_scaled(self, node: FlatValue) -> bool:
        return node in self.dependent and is_float(node.atom)


def _converted(x: Value, factor: Value) -> Value:
    return times(x, factor).astype(jnp.result_type(x))


class _Runner:
    """Takes the scale out before each nonlinear step, and puts it back after."""

    def __init__(self, backward: _Backward, scale: Value) -> None:
        self.backward, self.scale = backward, scale

    def _as(
        self, targets: Sequence[FlatValue], given: Sequence[FlatValue], xs: Sequence[Value]
    ) -> list[Value]:
        """Scales the constants that take the place of scaled values."""
        is_scaled = self.backward.is_scaled
        return [
            _converted(x, self.scale) if is_scaled(target) and not is_scaled(source) else x
            for target, source, x in zip(targets, given, xs, strict=True)
        ]

    def body(self, jaxpr: Jaxpr, path: Path, args: Sequence[Value]) -> list[Value]:
        env = Env.of(jaxpr, args)
        for eqn in opened(jaxpr).eqns:
            with as_if(eqn):
                env.write(eqn.outvars, self._equation((*path, eqn), env.read(eqn.invars)))
        return env.read(opened(jaxpr).outvars)

    def _equation(self, path: Path, args: list[Value]) -> list[Value]:
        eqn, backward = path[-1], self.backward
        if path not in backward.changed:
            return bind(eqn, args)
        step = backward.steps[path]
        if step.name in _ENTERED:
            return self._call(step, args)
        is_scaled = list(map(backward.is_scaled, step.inputs))
        if step.name in p.ELEMENTWISE:  # Unscaled, a float16 value could underflow.
            args = [widen(x) if is_inexact(x) else x for x in args]
        pairs = zip(args, is_scaled, strict=True)
        results = bind(eqn, [_converted(x, 1 / self.scale) if is_so else x for x, is_so in pairs])
        outputs = backward.flat.results[path]
        return [
            times(x, self.scale).astype(walk.aval_of(node.atom).dtype)
            if backward.is_scaled(node)
            else x
            for x, node in zip(results, outputs, strict=True)
        ]

    def _call(self, step: Step, args: list[Value]) -> list[Value]:
        eqn, flat = step.path[-1], self.backward.flat
        outputs = flat.results[step.path]

        def run(body: Jaxpr, *values: Value) -> list[Value]:
            results = self.body(body, step.path, values)
            return self._as(outputs, flat.bodies[step.path, id(body)][1], results)

        bodies = walk.rewritable_bodies(eqn)
        if step.name == p.COND:
            return lax.switch(args[0], [functools.partial(run, x) for x in bodies], *args[1:])
        if step.name == p.SHARD_MAP:
            return shard_map_like(eqn, functools.partial(run, bodies[0]), args)
        if step.name == p.SCAN:
            args = self._as(flat.bodies[step.path, id(bodies[0])][0], step.inputs, args)
            return scan_like(eqn, functools.partial(run, bodies[0]), args)
        if step.name == p.REMAT and eqn.params["prevent_cse"]:
            args = lax.optimization_barrier(args)
        return run(bodies[0], *args)


def is_linear(jaxpr: Jaxpr, cotangents: int) -> bool:
    """Whether a scale can pass through a program, whose first inputs are that many cotangents."""
    return not _Backward(jaxpr, cotangents).changed


def run(
    jaxpr: Jaxpr, cotangents: Sequence[Value], others: Sequence[Value], scale: Value
) -> tuple[list[Value], list[bool]]:
    """Runs a backward pass on `cotangents` that are not scaled.

    Returns:
      Its results, and whether each is already multiplied by the scale.
    """
    backward = _Backward(jaxpr, len(cotangents))
    types = [walk.aval_of(v).dtype for v in opened(jaxpr).invars[: len(cotangents)]]
    if backward.changed and not backward.has_float16:  # Nothing needs the scale on the way.
        env = Env.of(jaxpr, [*map(jnp.asarray, cotangents, types), *others])
        env.run(opened(jaxpr).eqns)
        return env.read(opened(jaxpr).outvars), [False] * len(opened(jaxpr).outvars)
    scaled = [times(x, scale).astype(dtype) for x, dtype in zip(cotangents, types, strict=True)]
    results = _Runner(backward, scale).body(jaxpr, (), [*scaled, *others])
    return results, list(map(backward.is_scaled, backward.flat.outputs))
