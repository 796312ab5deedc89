"""The one primitive that replaces `dot_general`, its ragged form and convolutions.

Nothing in JAX does this job. With `preferred_element_type` both backward matmuls run in float32,
`custom_vjp` loses forward mode, and `linear_call` loses `vmap`.

Its arguments are the left operand and its scales, the right operand and its scales, and for a
ragged product the group sizes. Its parameters are:

- `spec`, which describes the product;
- `scaled`, the number of arrays of scales that follow each operand;
- `raw`. If it is true, the operands are already rounded, and the result is narrow and has not been
  multiplied by their scales. The backward pass can then keep that narrow result.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import ad_checkpoint
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval as pe

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.walk import Aval, Eqn, Jaxpr, Value, Var, aval_of, is_var
from jmp_scale._matmul import product, rounding
from jmp_scale._matmul.backends import BACKENDS, Backend, block_scaled
from jmp_scale._matmul.ops import bilinear
from jmp_scale._matmul.rounding import Operand
from jmp_scale._matmul.spec import Spec

T = TypeVar("T")
Scaled = tuple[int, int]

matmul_p = core.Primitive("mixed_matmul")


def matmul(
    spec: Spec, left: Operand, right: Operand, *groups: jax.Array, raw: bool = False
) -> jax.Array:
    """Multiplies two operands in reduced precision, giving float32 unless `raw`."""
    args = (x for x in (*left, *right, *groups) if x is not None)
    scaled = tuple(sum(x is not None for x in operand[1:]) for operand in (left, right))
    return matmul_p.bind(*args, spec=spec, scaled=scaled, raw=raw)


def holds_matmul(eqn: Eqn) -> bool:
    name = walk.kind(eqn)
    if name == p.EXPORTED:
        return bool(re.search(r"\.(dot_general|convolution)", eqn.params["exported"].mlir_module()))
    is_matmul = name in {*p.MATMULS, *p.FOREIGN, p.CUDNN_ATTENTION} or eqn.primitive is matmul_p
    return is_matmul or any(map(_body_holds_matmul, walk.bodies(eqn)))


@walk.per_jaxpr
def _body_holds_matmul(jaxpr: Jaxpr) -> bool:
    return any(map(holds_matmul, jaxpr.eqns))


def by_operand(args: Sequence[T], scaled: Scaled) -> list[tuple[T, ...]]:
    """Splits a list with an entry for each argument of the primitive into the two operands'."""
    remaining = iter(args)
    return [tuple(itertools.islice(remaining, 1 + count)) for count in scaled]


def groups_in(args: Sequence[T], scaled: Scaled) -> Sequence[T]:
    """The entry for the group sizes in such a list, or none if the product is not ragged."""
    return args[2 + sum(scaled) :]


def operands(args: Sequence[jax.Array], scaled: Scaled) -> list[Operand]:
    return [Operand(*pair) for pair in by_operand(args, scaled)]


def _traced(avals: Sequence[Aval], spec: Spec, scaled: Scaled) -> Jaxpr:
    (left, *_), (right, *_) = by_operand(avals, scaled)
    return bilinear.trace(spec.op, left, right, *groups_in(avals, scaled))


def replaced_equation(eqn: Eqn) -> Eqn:
    """The float32 matmul that an equation of this primitive stands for."""
    avals = list(map(aval_of, eqn.invars))
    return bilinear.core_equation(_traced(avals, eqn.params["spec"], eqn.params["scaled"]))


@matmul_p.def_abstract_eval
def _abstract_eval(*avals: Aval, spec: Spec, scaled: Scaled, raw: bool) -> Aval:
    (aval,) = _traced(avals, spec, scaled).out_avals
    dtype = jnp.bfloat16 if rounding.packs_result(spec) else spec.product.result
    return aval.update(dtype=jnp.dtype(dtype)) if raw else aval


def _run(
    backend: Backend | None, *args: jax.Array, spec: Spec, scaled: Scaled, raw: bool
) -> jax.Array:
    (left, right), groups = operands(args, scaled), groups_in(args, scaled)
    if raw:
        result = product.multiply(backend, spec, left, right, *groups)
        return rounding.packed(result) if rounding.packs_result(spec) else result
    return product.compute(backend, spec, left, right, *groups)


_eager: dict[str | None, Callable[..., jax.Array]] = {}


def register_backend(platform: str | None, backend: Backend) -> None:
    run = functools.partial(_run, backend)
    _eager[platform] = jax.jit(run, static_argnames=("spec", "scaled", "raw"))

    def lower(
        context: mlir.LoweringRuleContext, *args: Value, spec: Spec, scaled: Scaled, raw: bool
    ) -> Value:
        is_native = block_scaled.supports(context, spec, is_ragged=bool(groups_in(args, scaled)))
        chosen = functools.partial(_run, None) if is_native else run
        lowered = mlir.lower_fun(chosen, multiple_results=False)
        return lowered(context, *args, spec=spec, scaled=scaled, raw=raw)

    mlir.register_lowering(matmul_p, lower, platform=platform)


for _platform, _backend in BACKENDS.items():
    register_backend(_platform, _backend)


@matmul_p.def_impl
def _impl(*args: jax.Array, spec: Spec, scaled: Scaled, raw: bool) -> jax.Array:
    # A jitted `bind` would call itself for ever under `disable_jit` and `debug_nans`.
    run = _eager.get(jax.default_backend(), _eager[None])
    return run(*args, spec=spec, scaled=scaled, raw=raw)


def tangent_terms(
    spec: Spec, sides: Sequence[Operand], tangents: Mapping[int, jax.Array], *groups: jax.Array
) -> Iterator[jax.Array]:
    """The terms of the product rule: each operand's tangent, by side, times the other operand."""
    for side, tangent in tangents.items():
        other, linear = sides[1 - side], spec.of_tangent(side)
        if spec.saves_narrow:
            backward = linear.transposed(side, jax.typeof(tangent))
            if rounding.is_coarse(backward, 1 - side):
                other, is_rotated = rounding.quantize(spec, 1 - side, other), False
            else:
                other, is_rotated = rounding.to_save(backward, 1 - side, other)
            linear = linear.with_rotated(1 - side, is_rotated)
        pair = (Operand(tangent), other) if side == 0 else (other, Operand(tangent))
        yield matmul(linear, *pair, *groups)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    spec: Spec,
    scaled: Scaled,
    raw: bool,
) -> tuple[jax.Array, jax.Array | ad.Zero]:
    sides, groups = operands(primals, scaled), groups_in(primals, scaled)
    if spec.saves_narrow and not raw:
        rounded = [rounding.quantize(spec, side, x) for side, x in enumerate(sides)]
        result = matmul(spec, rounded[0], rounded[1], *groups, raw=True)
        scales = rounding.result_scales(spec, rounded, result.ndim)
        result = rounding.decode(result, *scales, is_packed=rounding.packs_result(spec))
    else:
        result = matmul(spec, sides[0], sides[1], *groups, raw=raw)
    pairs = enumerate(by_operand(tangents, scaled))
    live = {side: tangent for side, (tangent, *_) in pairs if type(tangent) is not ad.Zero}
    terms = [term.astype(result.dtype) for term in tangent_terms(spec, sides, live, *groups)]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(ad.add_tangents, terms)


ad.primitive_jvps[matmul_p] = _jvp


def _transpose(
    cotangent: jax.Array, *args: jax.Array, spec: Spec, scaled: Scaled, raw: bool
) -> list[jax.Array | None]:
    if type(cotangent) is ad.Zero:
        return [None] * len(args)
    sides, groups = operands(args, scaled), groups_in(args, scaled)
    side = 0 if ad.is_undefined_primal(sides[0].values) else 1
    linear = sides[side].values
    sides[side] = Operand(cotangent)
    result = matmul(spec.transposed(side, linear.aval), sides[0], sides[1], *groups)
    return [result.astype(linear.aval.dtype) if arg is linear else None for arg in args]


ad.primitive_transposes[matmul_p] = _transpose


class MappedAxis(Protocol):
    size: int
    explicit_mesh_axis: str | None


def _batch(
    axis: MappedAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    spec: Spec,
    scaled: Scaled,
    raw: bool,
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return matmul_p.bind(*args, spec=spec, scaled=scaled, raw=raw), None
    front = lambda x, d: batching.bdim_at_front(x, d, axis.size, axis.explicit_mesh_axis)
    groups = list(map(front, groups_in(args, scaled), groups_in(dims, scaled)))
    sides, mapped = operands(args, scaled), []
    for side, its_dims in enumerate(by_operand(dims, scaled)):
        # JAX maps a ragged product over all of its operands or none.
        mapped.append(bool(groups) or any(dim is not None for dim in its_dims))
        if mapped[-1]:
            pairs = zip(sides[side], its_dims, strict=False)
            sides[side] = Operand(*(front(x, dim) for x, dim in pairs if x is not None))
    return matmul(spec.batched(*mapped), sides[0], sides[1], *groups, raw=raw), 0


batching.fancy_primitive_batchers[matmul_p] = _batch

# What a checkpoint's partial evaluation asks of an equation: its part in the forward pass, its part
# in the backward pass, which results are unknown, which the backward pass has, and its residuals.
_Split = tuple[Eqn | None, Eqn | None, list[bool], list[bool], list[Var]]


def _under_checkpoint(
    policy: Callable[..., object], unknown: Sequence[bool], staged: Sequence[bool], eqn: Eqn
) -> _Split:
    """Asks a `jax.checkpoint` policy about the matmul that this one replaced.

    Policies such as `dots_saveable` know no other primitive, and would recompute ours.
    """
    needed = [v for v, has in zip(eqn.invars, staged, strict=True) if is_var(v) and not has]
    if any(unknown):
        return None, eqn, [True], [True], needed
    dot = replaced_equation(eqn)
    verdict = policy(dot.primitive, *(v.aval for v in dot.invars), **dot.params)
    if isinstance(verdict, ad_checkpoint.Offloadable):
        return _offloaded(eqn, verdict)
    if verdict is True or verdict is ad_checkpoint.Saveable:
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], needed


def _offloaded(eqn: Eqn, verdict: ad_checkpoint.Offloadable) -> _Split:
    def move(x: jax.Array, kind: str) -> jax.Array:
        return jax.device_put(
            x, jax.memory.Space.Host if "host" in kind else jax.memory.Space.Device
        )

    def compute_and_store(*args: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = matmul_p.bind(*args, **eqn.params)
        return result, move(result, verdict.dst)

    with jax.disable_jit(False):
        (store,) = jax.make_jaxpr(jax.jit(compute_and_store))(*(v.aval for v in eqn.invars)).eqns
    stored = store.outvars[1]
    (load,) = jax.make_jaxpr(lambda x: move(x, verdict.src))(stored.aval).eqns
    store = store.replace(invars=eqn.invars, outvars=[*eqn.outvars, stored])
    return store, load.replace(invars=[stored], outvars=eqn.outvars), [False], [True], [stored]


pe.partial_eval_jaxpr_custom_rules[matmul_p] = _under_checkpoint
