"""Loss scales that stand alone, with jmp's interface."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmp_scale._common.trees import is_inexact, is_traced, widen
from jmp_scale._scaling import rule

T = TypeVar("T")

_OVERWRITE = jax.tree_util.DictKey("_overwrite_with_gradient")


def is_overwrite(path: jax.tree_util.KeyPath) -> bool:
    """Whether a leaf is Flax's float8 state, whose "gradient" is really its next value."""
    return _OVERWRITE in path


def times(leaf: ArrayLike, factor: ArrayLike) -> jax.Array:
    """Multiplies in float32, or in the leaf's own dtype if that is wider."""
    wide = jnp.asarray(widen(leaf))
    return wide * jnp.asarray(factor).astype(wide.dtype)


def multiply(tree: T, factor: ArrayLike) -> T:
    """Multiplies the leaves that are losses or gradients, and passes the others through."""
    return jax.tree.map_with_path(
        lambda path, x: times(x, factor) if is_inexact(x) and not is_overwrite(path) else x, tree
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoOpLossScale:
    """A scale that is always 1, for formats with float32's range, such as bfloat16.

    `with_loss_scale` still skips bad steps with it.

    Examples:
      >>> import jmp_scale as jms
      >>> jms.NoOpLossScale().scale(3.0)
      3.0
    """

    @property
    def loss_scale(self) -> np.float32:
        """Always 1."""
        return np.float32(1)

    def scale(self, tree: T) -> T:
        """Returns `tree`."""
        return tree

    def unscale(self, tree: T) -> T:
        """Returns `tree`."""
        return tree

    def adjust(self, grads_finite: ArrayLike) -> "NoOpLossScale":
        """Returns this scale."""
        return self


class _Multiplies:
    loss_scale: Any

    def scale(self, tree: T) -> T:
        """Multiplies the floating-point leaves by the scale, widening them to float32 first."""
        return multiply(tree, self.loss_scale)

    def unscale(self, tree: T) -> T:
        """Divides the floating-point leaves by the scale, widening them to float32 first."""
        return multiply(tree, 1 / self.loss_scale)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticLossScale(_Multiplies):
    """A scale that never changes. As a pytree it has no leaves.

    If it is too high, every step overflows and is skipped. `check` reports that.

    Attributes:
      loss_scale: The scale, a positive number. A power of two adds no rounding error.

    Examples:
      >>> import jmp_scale as jms
      >>> scale = jms.StaticLossScale(1024)
      >>> float(scale.scale(0.5)), float(scale.unscale(512.0))
      (512.0, 0.5)
    """

    loss_scale: Any

    def __post_init__(self) -> None:
        rule.validate(loss_scale=self.loss_scale)
        value = self.loss_scale
        value = value.astype(jnp.float32) if is_traced(value) else np.float32(float(value))
        object.__setattr__(self, "loss_scale", value)

    def adjust(self, grads_finite: ArrayLike) -> "StaticLossScale":
        """Returns this scale."""
        return self


_SETTINGS = {
    "period": int,
    "factor": float,
    "min_loss_scale": float,
    "backoff_factor": float,
    "max_loss_scale": float,
    "hysteresis": int,
}
_ADAPTIVE_STATE = ("period", "window_steps", "window_overflows")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class DynamicLossScale(_Multiplies):
    """A scale that grows while gradients are finite and backs off when they overflow.

    Pass it to `with_loss_scale`, or use it in a loop of your own through `scale`, `unscale` and
    `adjust`, as in jmp. It is an immutable pytree with the leaves `loss_scale` and `counter`.
    Hysteresis and an adaptive period add leaves for their own counts.

    Attributes:
      loss_scale: The scale, held in float32 and clamped into the bounds.
      counter: The number of finite steps since the last growth or overflow.
      period: The number of finite steps in a row after which the scale grows.
      factor: What the scale is multiplied by when it grows. For a scale that moves gradually, use
        `factor=1.1, backoff_factor=0.8`.
      min_loss_scale: The floor, which may be as low as 0.
      backoff_factor: What the scale is multiplied by when it backs off; `1 / factor` if None.
      max_loss_scale: The ceiling.
      hysteresis: The scale backs off only once this many steps have overflowed since it last grew.
        From then on, it backs off at every overflow.
      adaptive_period: Whether to adjust `period` after every 100 steps. It doubles (up to 10,000)
        if over 10% of them overflowed, and halves (down to 100) if under 1% did.

    Examples:
      >>> import jmp_scale as jms
      >>> scale = jms.DynamicLossScale(1024, period=2)
      >>> for finite in (True, True, False):
      ...     scale = scale.adjust(finite)
      ...     print(float(scale.loss_scale))
      1024.0
      2048.0
      1024.0
    """

    loss_scale: Any = 2.0**16
    counter: Any = 0
    period: Any = 2000
    factor: Any = 2
    min_loss_scale: Any = 1
    _: dataclasses.KW_ONLY
    backoff_factor: Any = None
    max_loss_scale: Any = 2.0**24
    hysteresis: Any = 1
    adaptive_period: bool = False
    overflows: Any = dataclasses.field(default=np.int32(0), init=False, repr=False)
    window_steps: Any = dataclasses.field(default=np.int32(0), init=False, repr=False)
    window_overflows: Any = dataclasses.field(default=np.int32(0), init=False, repr=False)

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in _SETTINGS}
        if self.backoff_factor is None:
            del values["backoff_factor"]
        rule.validate(loss_scale=self.loss_scale, counter=self.counter, **values)
        rule.check_flags(adaptive_period=self.adaptive_period)
        values = {k: v if is_traced(v) else _SETTINGS[k](v) for k, v in values.items()}
        low, high = values["min_loss_scale"], values["max_loss_scale"]
        # NumPy where it will do, so that building a scale starts no backend.
        on_device = any(isinstance(v, jax.Array) for v in (self.loss_scale, low, high))
        xp: Any = jnp if on_device else np
        scale = xp.clip(xp.asarray(self.loss_scale, np.float32), low, high)
        values["loss_scale"] = xp.minimum(scale, rule.LARGEST_SCALE)
        xp = jnp if isinstance(self.counter, jax.Array) else np
        values["counter"] = xp.asarray(self.counter, np.int32)[()]
        if self.adaptive_period and not is_traced(self.period):
            values["period"] = np.int32(values["period"])
        vars(self).update(values, _leaves=self._leaf_names(values))

    def _leaf_names(self, values: dict[str, Any]) -> tuple[str, ...]:
        names = ["loss_scale", "counter"]
        if is_traced(self.hysteresis) or self.hysteresis > 1:
            names.append("overflows")
        if self.adaptive_period:
            names.extend(_ADAPTIVE_STATE)
        names.extend(name for name, v in values.items() if is_traced(v) and name not in names)
        return tuple(names)

    def adjust(self, grads_finite: ArrayLike) -> "DynamicLossScale":
        """Returns the scale for the next step, given whether this one's gradients were finite."""
        if jnp.ndim(grads_finite) != 0:
            raise ValueError("grads_finite must be a boolean scalar, such as all_finite(grads).")
        state = rule.advance(to_scale_state(self), jnp.asarray(grads_finite, bool))
        _, static = self.tree_flatten_with_keys()
        leaves = [getattr(state, name, getattr(self, name)) for name in static[0]]
        return self.tree_unflatten(static, leaves)

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        names = vars(self)["_leaves"]
        others = (f.name for f in dataclasses.fields(self) if f.init and f.name not in names)
        static = (names, tuple((name, getattr(self, name)) for name in others))
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "DynamicLossScale":
        # No validation: checkpointers and sharding specs put other things in the leaves.
        names, settings = static
        scale = object.__new__(cls)
        vars(scale).update(settings, _leaves=names, **dict(zip(names, leaves, strict=True)))
        return scale


LossScale = NoOpLossScale | StaticLossScale | DynamicLossScale


def to_scale_state(scale: LossScale) -> rule.ScaleState:
    """Returns the array form, in which one rule serves all three kinds."""
    if not isinstance(scale, DynamicLossScale):
        scale = DynamicLossScale(
            scale.loss_scale, factor=1, min_loss_scale=0, max_loss_scale=rule.LARGEST_SCALE
        )
    copied = set(rule.ScaleState._fields) & {f.name for f in dataclasses.fields(scale)}
    values = {name: getattr(scale, name) for name in copied}
    if scale.backoff_factor is None:
        values["backoff_factor"] = 1 / scale.factor
    return rule.make_scale_state(
        **values,
        growth_factor=scale.factor,
        initial_scale=scale.loss_scale,
        initial_period=scale.period,
    )
