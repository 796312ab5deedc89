"""An identity that keeps an array, and its cotangent, in row-major order on one NVIDIA GPU."""

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels import partition

_row_major_p = core.Primitive("row_major")
row_major = _row_major_p.bind


def _constrained(x: jax.Array) -> list[jax.Array]:
    return [with_layout_constraint(x, Layout(tuple(range(x.ndim))))]


def _lower_for_gpu(context: mlir.LoweringRuleContext, x: Value) -> Value:
    is_exported = context.module_context.lowering_parameters.for_export
    if is_exported or not partition.is_local(context):
        return [x]
    return mlir.lower_fun(_constrained)(context, x)


_row_major_p.def_impl(lambda x: x)
_row_major_p.def_abstract_eval(lambda aval: aval)
ad.deflinear2(_row_major_p, lambda cotangent, _: [row_major(cotangent)])
batching.defvectorized(_row_major_p)
mlir.register_lowering(_row_major_p, lambda _, x: [x])
mlir.register_lowering(_row_major_p, _lower_for_gpu, platform="cuda")
