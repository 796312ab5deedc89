"""`quantize` and `dequantize`: choosing a tree's matrices, and converting one at a time."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jmp_scale._common import nnx
from jmp_scale._common.progress import stages_shown
from jmp_scale._common.settings import as_names
from jmp_scale._common.trees import PyTree, is_traced, path_matches, path_name
from jmp_scale._jaxpr.walk import Value
from jmp_scale._precision.codes import FORMATS, NOT_FINITE, Form, Parts, encode
from jmp_scale._precision.frozen import Quantized, expand_p, is_quantized, register_with_flax

T = TypeVar("T")

_LEAST_SIDE, _LEAST_SIZE = 96, 120 * 120
_SLOW = 2**24  # Quantizing so many weights takes long enough to show progress.
# A deep stack of norm scales has a matrix's shape, and so has an adapter of high rank.
_NO_MATRIX = re.compile(
    r"(bias|scale|gain|gamma|beta)[^/]*$|(norm|\bln)[^/]*(/weight|/w|/g)?$|\bb(_[^/]*|\d*)/?$"
    r"|lora_?[ab](/[^/]*)?$"
)


def _is_matrix(shape: Sequence[int], name: str) -> bool:
    is_large = lambda a, b: min(a, b) >= _LEAST_SIDE and a * b >= _LEAST_SIZE
    if len(shape) < 2 or is_large(*shape[-2:]):
        return len(shape) >= 2
    if len(shape) == 2:
        return False
    # Attention's kernels are (inputs, heads, width) and (heads, width, outputs).
    first, middle, last = shape[-3:]
    is_output = name.endswith("kernel") or last / 2 <= first * middle <= 2 * last
    return is_large(first, middle * last) or (is_output and is_large(first * middle, last))


def _is_chosen(name: str, leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return False
    is_wide = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > 1
    return is_wide and _is_matrix(leaf.shape, name) and not _NO_MATRIX.search(name.lower())


def _map_weights(convert: Callable[[str, Any], Any], tree: T, prefix: tuple[Any, ...] = ()) -> T:
    """Maps over leaves and quantized weights. NNX's shared variables stay shared."""
    flax = nnx.loaded()

    def visit(path: tuple[Any, ...], node: Any) -> Any:
        path = (*prefix, *path)
        if nnx.is_node(node):
            graph, state = flax.split(node)
            return flax.merge(graph, _map_weights(convert, state, path), copy=True)
        if not nnx.is_mutable(node):
            return convert(path_name(path), node)
        if isinstance(node, flax.LoRAParam) or not isinstance(node, flax.Param):
            return jax.tree.map(lambda x: x, node)
        inner = lambda tail, x: convert(path_name((*path, *tail)), x)
        return jax.tree.map_with_path(inner, node, is_leaf=is_quantized)

    return jax.tree.map_with_path(
        visit, tree, is_leaf=lambda x: is_quantized(x) or nnx.is_mutable(x)
    )


def _like(sharding: object, shape: Sequence[int]) -> NamedSharding | None:
    """The original's sharding for one part, along the axes that it still divides."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    count = lambda names: math.prod(sharding.mesh.shape[x] for x in jax.tree.leaves(names))
    pairs = zip(sharding.spec, shape, strict=False)
    return sharding.update(spec=PartitionSpec(*(None if n % count(x) else x for x, n in pairs)))


@functools.partial(jax.jit, static_argnames=("form", "shardings"))
def _encoded(weight: jax.Array, form: Form, shardings: tuple[Any, ...]) -> Parts:
    run, mesh = functools.partial(encode, form=form), jax.typeof(weight).sharding.mesh
    if mesh.explicit_axes:
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(weight)
    is_placed = shardings[0] is not None and not mesh.manual_axes
    return jax.lax.with_sharding_constraint(run(weight), shardings) if is_placed else run(weight)


def _parts(weight: Value, form: Form) -> tuple[Value, ...]:
    if isinstance(weight, np.ndarray) and weight.ndim > 2 and weight[0].size >= _SLOW // 16:
        layers = [jax.block_until_ready(_parts(layer, form)) for layer in weight]
        return tuple(map(jnp.stack, zip(*layers, strict=True)))
    plain = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    shapes = jax.eval_shape(functools.partial(encode, form=form), plain)
    if is_traced(weight):
        given = jax.typeof(weight).sharding if jax.typeof(weight).sharding.mesh.explicit_axes else 0
    else:
        given = getattr(weight, "sharding", None)
    shardings = tuple(_like(given, x.shape) for x in shapes)
    if isinstance(weight, jax.ShapeDtypeStruct):
        return tuple(x.update(sharding=s) for x, s in zip(shapes, shardings, strict=True))
    return _encoded(weight, form, shardings)


def _quantized(name: str, weight: Value, format: str) -> Quantized:
    dtype = jax.dtypes.canonicalize_dtype(weight.dtype).name
    form = Form(format, dtype, tuple(weight.shape[-2:]))
    parts = _parts(weight, form)
    has_values = isinstance(parts[2], jax.Array) and not is_traced(parts[2])
    if has_values and jnp.any(parts[2] == NOT_FINITE):
        raise ValueError(
            f"The weight {name or '(root)'!r} holds a NaN or an infinity, which cannot be "
            "quantized. Check the file that it came from, or name it in exempt."
        )
    return Quantized(parts, form)


def quantize(tree: T, format: str = "nf4", *, exempt: str | Sequence[str] = ()) -> T:
    """Stores a pytree's matrices in 4 or 8 bits, as frozen weights for an `autocast` function.

    It takes the floating-point matrices of about 128 by 128 or more, stacked or not, and leaves
    biases, norm scales and adapters as they are. Arrays are converted one at a time, so those that
    you pass as NumPy arrays are never all on the device. It also works on shapes, and under `jit`,
    where a weight that is not finite gives results that are not finite, in place of an error.

    Args:
      tree: A pytree, or an NNX or Equinox module. It is not changed.
      format: `"nf4"`, which takes 4.14 bits for each weight, or `"int8"`, which takes 8.14.
      exempt: Patterns for the paths of matrices to leave as they are, such as `"embedding"`.

    Returns:
      A pytree of arrays. An `autocast` function takes it where it took `tree`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> frozen = jms.quantize({"kernel": jnp.ones((256, 256)), "bias": jnp.ones(256)})
      >>> frozen["kernel"], frozen["kernel"].nbytes
      (Quantized(nf4, float32, (256, 256)), 33920)
      >>> layer = jms.autocast(lambda p, x: x @ p["kernel"] + p["bias"], "mixed")
      >>> bool(abs(layer(frozen, jnp.ones(256))[0] - 257) < 2)
      True
    """
    if format not in FORMATS:
        raise ValueError(f"format must be one of {FORMATS}, got {format!r}.")
    patterns, leaves = as_names(exempt, "exempt"), list[tuple[str, Value]]()
    _map_weights(lambda name, leaf: leaves.append((name, leaf)) or leaf, tree)  # type: ignore[func-returns-value]
    for pattern in patterns:
        if not any(path_matches(pattern, name) for name, _ in leaves):
            some = ", ".join(repr(name) for name, _ in leaves[:8])
            raise ValueError(
                f"exempt pattern {pattern!r} matches no weight. Paths are like {some}."
            )
    register_with_flax()

    def is_wanted(name: str, leaf: Value) -> bool:
        return _is_chosen(name, leaf) and not any(path_matches(x, name) for x in patterns)

    chosen = [leaf for name, leaf in leaves if is_wanted(name, leaf)]
    real = [x for x in chosen if not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct)]
    count = sum(x.size for x in real)
    with stages_shown("quantize", is_shown=count >= _SLOW and len(real) > 1) as stages:
        stages.start(f"storing {count:,} weights in {format}", len(chosen))

        def convert(name: str, leaf: Value) -> Value:
            return stages.advance(_quantized(name, leaf, format)) if is_wanted(name, leaf) else leaf

        return _map_weights(convert, tree)


def dequantize(tree: T) -> T:
    """Returns a tree from `quantize` with ordinary arrays, in their original dtypes.

    Args:
      tree: A pytree, or an NNX or Equinox module. It is not changed.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> weight = jms.dequantize(jms.quantize(jnp.ones((128, 128), jnp.bfloat16)))
      >>> print(weight.dtype, weight[0, 0])
      bfloat16 0.996094
    """

    def convert(_: str, leaf: PyTree) -> PyTree:
        if not is_quantized(leaf):
            return leaf
        if isinstance(leaf.parts[0], jax.ShapeDtypeStruct):
            return leaf.parts[0].update(shape=leaf.shape, dtype=leaf.dtype)
        return expand_p.bind(*leaf.parts, form=leaf.form)

    return _map_weights(convert, tree)
