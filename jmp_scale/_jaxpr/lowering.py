"""What is known only when a program is lowered, and a layout constraint that depends on it."""

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scale._jaxpr.walk import Value

_row_major_p = core.Primitive("row_major")


def is_local(context: mlir.LoweringRuleContext) -> bool:
    """Whether the operands are already one device's own."""
    given: Value = context.module_context.axis_context
    if hasattr(given, "mesh"):
        return {*given.manual_axes, *given.mesh.manual_axes} == set(given.mesh.axis_names)
    return bool(given.num_devices == 1)


def row_major(x: jax.Array, *, if_sharded: bool) -> jax.Array:
    """Keeps an array and its cotangent in row-major order on an NVIDIA GPU, unless exported."""
    return _row_major_p.bind(x, if_sharded=if_sharded)


def _lower_for_gpu(context: mlir.LoweringRuleContext, x: Value, *, if_sharded: bool) -> Value:
    is_exported = context.module_context.lowering_parameters.for_export
    if is_exported or not (if_sharded or is_local(context)):
        return [x]
    constrained = lambda x: [with_layout_constraint(x, Layout(tuple(range(x.ndim))))]
    return mlir.lower_fun(constrained)(context, x)


_row_major_p.def_impl(lambda x, **_: x)
_row_major_p.def_abstract_eval(lambda aval, **_: aval)
ad.deflinear2(_row_major_p, lambda cotangent, _, **params: [row_major(cotangent, **params)])
batching.defvectorized(_row_major_p)
mlir.register_lowering(_row_major_p, lambda context, x, **_: [x])
mlir.register_lowering(_row_major_p, _lower_for_gpu, platform="cuda")
