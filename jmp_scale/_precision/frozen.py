"""A quantized weight as a pytree, and the primitive that expands it to an array."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scale._common.trees import QUANTIZED_PARTS, PyTree, is_traced, path_name
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Aval, Value
from jmp_scale._precision.codes import Form, decode

VERSION = 1
expand_p = core.Primitive(p.EXPAND)
_is_expanding = contextvars.ContextVar("quantized weights act as arrays", default=False)


class NotAnArrayError(TypeError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` can ask about an array's attributes."""

    def __str__(self) -> str:
        return (
            "A quantized weight acts as an array only inside jmp_scale.autocast. Call the model "
            "through autocast(fun, policy), or get ordinary arrays with jmp_scale.dequantize(tree)."
        )


@contextlib.contextmanager
def expanding(is_on: bool = True) -> Iterator[None]:
    """Makes quantized weights act as arrays, and flatten to them, so that closures work too."""
    token = _is_expanding.set(is_on)
    try:
        yield
    finally:
        _is_expanding.reset(token)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """What `quantize` puts in place of a matrix: a pytree of three integer arrays.

    It has the `shape` and the `dtype` of the original, and its own size in `nbytes`.
    """

    parts: tuple[Value, ...]
    form: Form

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original."""
        return self.form.shape_of(self.parts[0].shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the original."""
        return jnp.dtype(self.form.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that are stored."""
        return sum(part.size for part in self.parts)

    def __repr__(self) -> str:
        held = self.shape if hasattr(self.parts[0], "dtype") else self.parts
        return f"Quantized({self.form.format}, {self.form.dtype}, {held})"

    def __reduce__(self) -> tuple[Callable[..., "Quantized"], tuple[object, ...]]:
        return unpickled, (VERSION, self.parts, tuple(self.form))

    def __jax_array__(self) -> jax.Array:
        if not _is_expanding.get():
            raise NotAnArrayError
        return expand(self)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise NotAnArrayError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(f"A quantized weight has no attribute {name!r}.")
        if not _is_expanding.get():
            raise NotAnArrayError
        return getattr(expand(self), name)


def _as_array(operation: Callable[..., Value], is_reflected: bool) -> Callable[..., Value]:
    def method(self: Quantized, *others: Value) -> Value:
        operands = self.__jax_array__(), *others
        return operation(*(operands[::-1] if is_reflected else operands))

    return method


for _name in ("getitem", "neg", "abs", "pow", "matmul", "mul", "add", "sub", "truediv"):
    setattr(Quantized, f"__{_name}__", _as_array(getattr(operator, _name), is_reflected=False))
for _name in ("matmul", "mul", "add", "sub", "truediv"):
    setattr(Quantized, f"__r{_name}__", _as_array(getattr(operator, _name), is_reflected=True))


def _keys(form: Form) -> tuple[str, ...]:
    return QUANTIZED_PARTS[form.format]


def _flatten(weight: Quantized) -> tuple[Sequence[Value], Form | None]:
    if _is_expanding.get() and all(isinstance(x, jax.Array | np.ndarray) for x in weight.parts):
        return [expand(weight)], None
    return weight.parts, weight.form


def _flatten_with_keys(weight: Quantized) -> tuple[list[tuple[Any, Value]], Form | None]:
    children, form = _flatten(weight)
    return list(zip(map(jax.tree_util.DictKey, _keys(weight.form)), children, strict=False)), form


def _unflatten(form: Form | None, children: Any) -> Any:
    return Quantized(tuple(children), form) if form else children[0]


jax.tree_util.register_pytree_with_keys(Quantized, _flatten_with_keys, _unflatten, _flatten)


def is_quantized(node: object) -> bool:
    return isinstance(node, Quantized)


def quantized_paths(tree: PyTree) -> list[str]:
    """The paths of a tree's quantized weights. A partition leaves empty ones, which don't count."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_quantized)
    return [path_name(at) for at, x in nodes if is_quantized(x) and x.parts[0] is not None]


def refuse_training(tree: PyTree) -> None:
    for path in quantized_paths(tree):
        raise TypeError(
            f"The weight {path or '(root)'!r} is quantized, so it is frozen and has no gradient. "
            "Keep it out of the trained tree: pass it as another argument, or leave it out with "
            "wrt= or a partition. To train it, name it in quantize(exempt=...)."
        )


def _from_state_dict(like: Quantized, stored: object) -> Quantized:
    keys = _keys(like.form)
    if not isinstance(stored, Mapping) or set(stored) != set(keys):
        found = sorted(stored) if isinstance(stored, Mapping) else "an ordinary array"
        raise ValueError(
            f"The target has a quantized weight with the parts {list(keys)}, but the file holds "
            f"{found}. Restore into a tree that is quantized as the saved one was."
        )
    if any(stored[key].shape != x.shape for key, x in zip(keys, like.parts, strict=True)):
        raise ValueError(f"The file's weight has another shape than the target's {like.shape}.")
    return Quantized(tuple(stored[key] for key in keys), like.form)


@functools.cache
def register_with_flax() -> None:
    """Flax is slow to import, so this waits for the first quantized weight."""
    from flax import serialization
    from flax.core.meta import AxisMetadata

    as_dict = lambda weight: dict(zip(_keys(weight.form), weight.parts, strict=True))
    serialization.register_serialization_state(Quantized, as_dict, _from_state_dict)
    # Linen unboxes a parameter before it checks the shape, whose error would not name the fix.
    AxisMetadata.register(Quantized)
    unchanged = lambda weight, *_: weight
    box = {"unbox": Quantized.__jax_array__, "add_axis": unchanged, "remove_axis": unchanged}
    for name, method in box.items():
        setattr(Quantized, name, method)


def unpickled(version: int, parts: tuple[Value, ...], form: tuple[Any, ...]) -> Quantized:
    """Pickles name this function and its module."""
    if version > VERSION:
        raise ValueError(f"These quantized weights have format {version}. Upgrade jmp_scale.")
    register_with_flax()
    return Quantized(parts, Form(*form))


def expand(weight: Quantized) -> jax.Array:
    parts, form = weight.parts, weight.form
    if not any(map(is_traced, parts)):  # XLA would expand a constant once, and keep it.
        parts = jax.lax.optimization_barrier(parts)
    return expand_p.bind(*parts, form=form)


def _abstract(codes: Aval, *_: Aval, form: Form) -> Aval:
    shape = form.shape_of(codes.shape)
    if not all(form.can_split(axis, -(-form.matrix[axis] // shape[axis])) for axis in (-2, -1)):
        raise ValueError(
            f"A quantized matrix of shape {form.matrix} cannot be cut into shards of {shape[-2:]}, "
            "which would split its blocks. Quantize inside shard_map, or shard another axis."
        )
    return codes.update(shape=shape, dtype=jnp.dtype(form.dtype), weak_type=False)


def _decoded(*parts: jax.Array, form: Form) -> jax.Array:
    run, sharding = functools.partial(decode, form=form), jax.typeof(parts[0]).sharding
    if not sharding.mesh.explicit_axes:
        return run(*parts)
    return jax.sharding.auto_axes(run, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(
        *parts
    )


def _batched(parts: Sequence[jax.Array], axes: Sequence[Any], *, form: Form) -> tuple[Value, int]:
    size = next(x.shape[axis] for x, axis in zip(parts, axes, strict=True) if axis is not None)
    moved = (batching.bdim_at_front(x, axis, size) for x, axis in zip(parts, axes, strict=True))
    return expand_p.bind(*moved, form=form), 0


expand_p.def_abstract_eval(_abstract)
expand_p.def_impl(jax.jit(_decoded, static_argnames="form"))
mlir.register_lowering(expand_p, mlir.lower_fun(_decoded, multiple_results=False))
ad.defjvp(expand_p, None, None, None)
batching.primitive_batchers[expand_p] = _batched
