"""Tracing a function of quantized weights, so that each is expanded only where it is used.

The function is traced on expanded weights, as it expects arrays. Its jaxpr is then run again with
the weights left as they are stored, through slices, casts, calls and loops, until some other
operation reads one.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
from jax import lax

from jmp_scale._common.trees import PyTree
from jmp_scale._jaxpr import primitives as p, staging, walk
from jmp_scale._jaxpr.inline import has_shardings
from jmp_scale._jaxpr.replay import Env, bind, scan_like, shard_map_like, while_like
from jmp_scale._jaxpr.staging import Staged
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, opened
from jmp_scale._precision.frozen import (
    NotAnArrayError,
    Quantized,
    expand_p,
    expanding,
    quantized_paths,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    """An array that is a quantized weight, after some casts."""

    weight: Quantized
    casts: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})


def _array(value: Value) -> Value:
    if not isinstance(value, _Stored):
        return value
    array = expand_p.bind(*value.weight.parts, form=value.weight.form)
    return functools.reduce(lax.convert_element_type, value.casts, array)


def _arrays(values: Sequence[Value]) -> list[Value]:
    return list(map(_array, values))


@walk.per_jaxpr
def _expands(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive is expand_p for eqn in walk.all_eqns(jaxpr))


def _keeps_matrices(eqn: Eqn) -> bool:
    """Whether an equation only rearranges the axes before the last two of its first operand."""
    name, params, shape = walk.kind(eqn), eqn.params, walk.aval_of(eqn.invars[0]).shape
    if any(getattr(v.aval, "shape", ())[-2:] != shape[-2:] for v in eqn.outvars):
        return False
    last_two = len(shape) - 2, len(shape) - 1
    if name == "transpose":
        return tuple(params["permutation"][-2:]) == last_two
    if name in ("squeeze", "unstack"):
        return max(params.get("dimensions") or [params["axis"]]) < last_two[0]
    if name == "reshape":
        return params["dimensions"] is None
    return name in ("slice", "dynamic_slice", "split", "stop_gradient", "copy", "pvary")


def _rearranged(eqn: Eqn, stored: _Stored, rest: Sequence[Value]) -> list[Value]:
    def apply(part: Value) -> list[Value]:
        sized = eqn.params.keys() & {"limit_indices", "slice_sizes", "new_sizes"}
        changes = {key: (*eqn.params[key][:-2], *part.shape[-2:]) for key in sized}
        return bind(eqn, [part, *rest], **changes)

    results = zip(*map(apply, stored.weight.parts), strict=True)
    return [_Stored(Quantized(parts, stored.weight.form), stored.casts) for parts in results]


def _scan(eqn: Eqn, args: list[Value]) -> list[Value]:
    _, carried, sliced = walk.scan_inputs(eqn)
    is_matrix = lambda x: isinstance(x, _Stored) and x.weight.ndim == 2
    is_read = lambda i, x: i in carried or (i in sliced and is_matrix(x))

    def trip(*values: Value) -> list[Value]:
        results = _run(eqn.params["jaxpr"], values)
        return [*_arrays(results[: len(carried)]), *results[len(carried) :]]

    return scan_like(eqn, trip, [_array(x) if is_read(i, x) else x for i, x in enumerate(args)])


def _while(eqn: Eqn, args: list[Value]) -> list[Value]:
    run = lambda body, *values: _arrays(_run(body, values))
    test, body = (functools.partial(run, x) for x in walk.rewritable_bodies(eqn))
    fixed = len(args) - len(eqn.outvars)
    return while_like(eqn, test, body, [*args[:fixed], *_arrays(args[fixed:])])


def _cond(eqn: Eqn, args: list[Value]) -> list[Value]:
    if eqn.params.get("branches_platforms"):
        return bind(eqn, _arrays(args))
    branch = lambda body: _arrays(_run(body, args[1:]))
    return lax.switch(args[0], [functools.partial(branch, x) for x in eqn.params["branches"]])


def _checkpoint(eqn: Eqn, args: list[Value]) -> list[Value]:
    params = walk.params(eqn)
    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
    body = functools.partial(_run, params["jaxpr"])
    return jax.checkpoint(body, policy=params["policy"], prevent_cse=prevent_cse)(args)


def _shard_map(eqn: Eqn, args: list[Value]) -> list[Value]:
    def whole_blocks(value: Value, spec: jax.P) -> Value:
        if not isinstance(value, _Stored):
            return value
        names = (*spec, *[None] * (value.weight.ndim - len(spec)))
        count = lambda i: math.prod(eqn.params["mesh"].shape[x] for x in jax.tree.leaves(names[i]))
        fits = all(value.weight.form.can_split(axis, count(axis)) for axis in (-2, -1))
        return value if fits else _array(value)

    args = list(map(whole_blocks, args, eqn.params["in_specs"]))
    return shard_map_like(eqn, lambda *shards: _arrays(_run(eqn.params["jaxpr"], shards)), args)


_ENTERED = {
    p.SCAN: _scan,
    p.WHILE: _while,
    p.COND: _cond,
    p.REMAT: _checkpoint,
    p.SHARD_MAP: _shard_map,
}


def _equation(eqn: Eqn, args: list[Value]) -> list[Value]:
    name, bodies = walk.kind(eqn), walk.bodies(eqn)
    if eqn.primitive is expand_p:
        return [_Stored(Quantized(tuple(args), eqn.params["form"]))]
    if not any(isinstance(x, _Stored) for x in args) and not any(map(_expands, bodies)):
        return bind(eqn, args)
    if name in _ENTERED:
        return _ENTERED[name](eqn, args)
    if name == p.CLOSED_CALL or (
        name == p.JIT and not has_shardings(eqn) and not walk.is_from_jax(bodies[0])
    ):
        return _run(walk.rewritable_bodies(eqn)[0], args)
    first = args[0] if args else None
    if isinstance(first, _Stored) and walk.is_float(
        eqn.outvars[0] if eqn.outvars else eqn.invars[0]
    ):
        if name == "convert_element_type":
            return [_Stored(first.weight, (*first.casts, eqn.params["new_dtype"].name))]
        if name == "sharding_constraint" or _keeps_matrices(eqn):
            return _rearranged(eqn, first, args[1:])
    return bind(eqn, _arrays(args))


def _run(jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
    env = Env.of(jaxpr, args)
    env.run(opened(jaxpr).eqns, _equation)
    return env.read(opened(jaxpr).outvars)


@contextlib.contextmanager
def _with_arrays(arguments: PyTree) -> Iterator[PyTree]:
    with expanding():
        yield jax.tree.map(lambda x: x, arguments)


def stage_frozen(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    scoped: bool = False,
) -> Staged:
    """`staging.stage`, for a function that is to see quantized weights as arrays."""
    with expanding(False):
        staged = staging.stage(fun, args, kwargs, scoped, around=_with_arrays)
        if not _expands(opened(staged.jaxpr)):
            return staged

        def flat(*inputs: Value) -> list[Value]:
            results, count = _run(staged.jaxpr, inputs), staged.result_count
            # NNX's transforms write every variable back. One that they only passed on stays stored.
            is_same = lambda x: isinstance(x, _Stored) and not x.casts
            changes = (x.weight if is_same(x) else _array(x) for x in results[count:])
            return [*_arrays(results[:count]), *changes]

        jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*staged.inputs)
        structure = jax.tree.structure(shapes)
    finish = lambda outputs: staged.finish(jax.tree.unflatten(structure, outputs))
    return dataclasses.replace(staged, jaxpr=jaxpr, finish=finish)


def stage_any(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    scoped: bool = False,
) -> Staged:
    """Traces a function that either calls `autocast`, and takes weights as stored, or does not."""
    try:
        return staging.stage(fun, args, kwargs, scoped)
    except Exception as error:
        if not isinstance(error, NotAnArrayError) and not quantized_paths((fun, args, kwargs)):
            raise
    return stage_frozen(fun, args, kwargs, scoped)
