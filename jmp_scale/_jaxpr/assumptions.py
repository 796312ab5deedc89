"""Checks that the installed JAX still writes programs the way this package reads them."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jmp_scale._jaxpr import primitives as p, walk

# The parameters that we read, apart from those in `BODY_PARAMS`.
_PARAMS = {
    p.DOT: ("dimension_numbers", "precision", "preferred_element_type", "out_sharding"),
    p.CONVOLUTION: ("dimension_numbers", "precision", "preferred_element_type"),
    p.RAGGED_DOT: ("ragged_dot_dimension_numbers", "precision", "preferred_element_type"),
    p.JIT: ("in_shardings", "out_shardings"),
    p.SCAN: ("length", "reverse"),
    p.WHILE: ("cond_nconsts", "body_nconsts"),
    p.COND: (),
    p.REMAT: ("prevent_cse", "differentiated", "policy"),
    p.CUSTOM_JVP: ("num_consts", "symbolic_zeros"),
    p.CUSTOM_VJP: ("num_consts", "symbolic_zeros"),
    p.CHECKPOINT_NAME: ("name",),
}


def _probe(x: jax.Array) -> object:
    """A function that uses every primitive in `_PARAMS`."""
    with jax.named_scope("outer"), jax.named_scope("inner"):
        product = jax.vmap(lambda row: lax.dot_general(row, x, (((0,), (0,)), ((), ()))))(x)
    image, with_jvp, with_vjp = x[None], jax.custom_jvp(lax.sin), jax.custom_vjp(lax.sin)
    with_jvp.defjvps(lambda t, *_: t)
    with_vjp.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return (
        lax.conv(image, image, (1,), "VALID"),
        lax.ragged_dot(x, image, jnp.full(1, 2, jnp.int32)),
        jax.jit(lambda x: x + x)(x),
        lax.scan(lambda carry, row: (carry + product, row), x, x),
        lax.while_loop(lambda x: x[0, 0] < 0, lax.exp, x),
        lax.cond(x[0, 0] < 0, lax.sin, lax.cos, x),
        jax.checkpoint(lax.sin)(checkpoint_name(x, "probe")),
        with_jvp(x),
        with_vjp(x),
    )


def _faults() -> Iterator[str]:
    # Under a mesh with explicit axes, a ragged product would need a sharding.
    with jax.disable_jit(False), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(_probe)(jax.ShapeDtypeStruct((2, 2), jnp.float32))
    found = {walk.kind(eqn): eqn for eqn in walk.opened(jaxpr).eqns}
    for name, params in _PARAMS.items():
        if name in found:
            wanted = {*params, *p.BODY_PARAMS.get(name, ())} - set(walk.params(found[name]))
            yield from (f"{name} has no parameter {key!r}" for key in sorted(wanted))
        else:
            yield f"no primitive is called {name!r}"
    if p.DOT in found and walk.scopes(found[p.DOT]) != ("outer", "inner"):
        yield "named scopes cannot be read"
    if p.SCAN in found and list(map(len, walk.scan_inputs(found[p.SCAN]))) != [1, 1, 1]:
        yield "a scan's operands cannot be told apart"


@functools.cache
def check_jax() -> None:
    """Raises if JAX has changed in a way that would give some matmul the wrong format."""
    faults = list(_faults())
    if faults:
        raise RuntimeError(
            f"jmp_scale cannot read the programs of jax {jax.__version__}: {'; '.join(faults)}. "
            "Upgrade jmp_scale, or install an earlier jax."
        )
