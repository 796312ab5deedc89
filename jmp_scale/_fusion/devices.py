"""An identity that makes JAX name the devices when it lowers a program.

cuDNN's partitioning needs them. JAX gives them only if it finds such an operation beforehand, in an
equation or a body, and a kernel that is chosen during lowering is in neither.
"""

import functools

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scale._jaxpr.walk import Jaxpr, Value, opened

_marker_p = core.Primitive("needs_devices")
_marker_p.def_impl(lambda x, body: x)
_marker_p.def_abstract_eval(lambda x, body: x)
mlir.register_lowering(_marker_p, lambda context, x, body: [x])
ad.deflinear2(_marker_p, lambda cotangent, x, body: [_marker_p.bind(cotangent, body=body)])
batching.defvectorized(_marker_p)


@functools.cache
def _partitioned_body() -> Jaxpr:
    """It is never run or lowered."""
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(partition=None, sharding_rule="i -> i")
    return opened(jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), "float32")))


def with_devices(x: Value) -> Value:
    return _marker_p.bind(x, body=_partitioned_body())
