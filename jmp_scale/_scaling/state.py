"""The optimizer state of `with_loss_scale`. Its field names are a checkpoint format."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jmp_scale._common.settings import check_version
from jmp_scale._common.trees import PyTree
from jmp_scale._scaling import rule

# The state names the bad leaf itself, as UTF-8, because an optimizer state need not have the
# parameters' structure and may be read back without them.
NAME_BYTES = 128
# Format 2 is format 1 with the narrow parts below in it. Each of them carries this number.
NARROW_VERSION, MOMENT8_VERSION = 2, 3


class Fault(NamedTuple):
    """What was wrong with the last skipped step."""

    first_bad_leaf: jax.Array
    first_bad_path: jax.Array
    nan_leaves: jax.Array
    inf_leaves: jax.Array


class Tally(NamedTuple):
    """Running statistics."""

    steps: jax.Array
    skipped: jax.Array
    growths: jax.Array
    backoffs: jax.Array
    finite: jax.Array
    clean_streak: jax.Array
    skipped_streak: jax.Array
    floor_streak: jax.Array  # Skips in a row for which the scale could not back off.
    previous_scale: jax.Array
    grad_norm: jax.Array


class BareLink(NamedTuple):
    """Stands for the inner state when `with_loss_scale` wraps nothing."""


class ClippingLink(NamedTuple):
    """As `BareLink`, with `max_norm` set."""


class LossScaleState(NamedTuple):
    """The state of `with_loss_scale`."""

    scale: rule.ScaleState
    tally: Tally
    fault: Fault
    inner_state: PyTree
    master: PyTree  # float32 copies of the narrow parameters, a `NarrowMaster`, or None.
    monitor: PyTree  # A `Monitor`, or None.


class Master24(NamedTuple):
    """Stands for the master copies when `master_bits=24`."""

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]  # Applied steps. It seeds the rounding.
    remainders: PyTree  # A byte for each element of the 16-bit parameters. See `split`.


class Master16(NamedTuple):
    """Stands for the master copies when `master_bits=16`."""

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]


class Moment16(NamedTuple):
    """Stands for one moment of the wrapped optimizer when `moment_bits=16`."""

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    values: PyTree


class Moment8(NamedTuple):
    """As `Moment16`, for `moment_bits=8`. Both trees have the structure of the parameters."""

    version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    values: PyTree
    exponents: PyTree  # One for each group; None where `values` holds floats. See `blockwise`.


NarrowMaster = Master24 | Master16
NarrowMoment = Moment16 | Moment8


def new_header(version: int = NARROW_VERSION) -> tuple[jax.Array, jax.Array]:
    """The version and count of a new narrow part."""
    return _count(version), jnp.zeros((), jnp.uint32)


class Shared(NamedTuple):
    """Stands for the leaf at the same path in the newest structure."""


class Earlier(NamedTuple):
    """The earlier structures of the wrapped optimizer's state. See `structure.py`."""

    stage: jax.Array  # The index of the one in use. The newest comes after the last of `states`.
    states: tuple[PyTree, ...]


_GrownFields = collections.namedtuple("_GrownFields", [*LossScaleState._fields, "earlier"])  # type: ignore[misc]


class GrownState(_GrownFields, LossScaleState):  # type: ignore[misc]
    """A `LossScaleState` with the extra field `earlier`.

    It is a class of its own so that states without earlier structures keep their stored format.
    """

    __slots__ = ()


def earlier_of(state: LossScaleState) -> Earlier | None:
    return state.earlier if isinstance(state, GrownState) else None  # type: ignore[attr-defined]


def with_earlier(state: LossScaleState, earlier: Earlier | None) -> LossScaleState:
    fields: Any = state[: len(LossScaleState._fields)]
    return LossScaleState(*fields) if earlier is None else GrownState(*fields, earlier)  # type: ignore[call-arg]


def validate_stored(state: LossScaleState) -> None:
    """Raises for a value that no run could have reached, and names its field."""
    fields = state.scale._asdict() | state.tally._asdict() | state.fault._asdict()
    del fields["first_bad_path"]
    rule.validate(**fields)
    is_part = lambda node: isinstance(node, NarrowMaster | NarrowMoment)
    for part in filter(is_part, jax.tree.leaves((state.master, state.inner_state), is_part)):
        if not isinstance(part.version, jax.core.Tracer):
            version = int(np.max(part.version))
            newest = MOMENT8_VERSION if isinstance(part, Moment8) else NARROW_VERSION
            check_version(f"The state's {type(part).__name__}", version, newest)


def _count(value: int = 0) -> jax.Array:
    return jnp.array(value, jnp.int32)


def no_fault() -> Fault:
    return Fault(_count(-1), jnp.zeros(NAME_BYTES, jnp.uint8), _count(), _count())


def new_tally(scale: rule.ScaleState) -> Tally:
    values = {name: _count() for name in Tally._fields}
    return Tally(**values)._replace(
        finite=jnp.array(True),
        previous_scale=jnp.copy(scale.loss_scale),
        grad_norm=jnp.zeros((), jnp.float32),
    )


@functools.partial(jax.jit, inline=True)
def record_step(
    old: rule.ScaleState,
    tally: Tally,
    finite: jax.Array,
    norm: jax.Array,
    too_large: jax.Array | None,
) -> tuple[rule.ScaleState, Tally]:
    """Moves the scale and the statistics on by one step."""
    new = rule.advance(old, finite)
    backoff_is_useless = rule.at_floor(old)
    if too_large is not None:  # The scale is not to blame, and a lower one would not help.
        new = jax.tree.map(lambda kept, moved: jnp.where(too_large, kept, moved), old, new)
        backoff_is_useless |= too_large

    def total(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(count), count)

    def streak(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, optax.safe_increment(count), 0)

    return new, Tally(
        steps=optax.safe_increment(tally.steps),
        skipped=total(tally.skipped, ~finite),
        growths=total(tally.growths, new.loss_scale > old.loss_scale),
        backoffs=total(tally.backoffs, new.loss_scale < old.loss_scale),
        finite=finite,
        clean_streak=streak(tally.clean_streak, finite),
        skipped_streak=streak(tally.skipped_streak, ~finite),
        floor_streak=streak(tally.floor_streak, ~finite & backoff_is_useless),
        previous_scale=old.loss_scale,
        grad_norm=norm.astype(jnp.float32),
    )


def encode_names(names: Sequence[str]) -> np.ndarray:
    """One row of bytes for each name. A name that is too long keeps its end."""
    rows = (name.encode(errors="replace")[-NAME_BYTES:].ljust(NAME_BYTES, b"\0") for name in names)
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(names), NAME_BYTES)


def decode_name(row: ArrayLike) -> str:
    return np.asarray(row, np.uint8).tobytes().rstrip(b"\0").decode(errors="ignore")


def worst_leaf(squares: jax.Array) -> jax.Array:
    """The first leaf that is not finite. If only their total overflowed, the largest."""
    return jnp.argmax(jnp.where(jnp.isfinite(squares), squares, jnp.inf)).astype(jnp.int32)


def find_fault(squares: jax.Array, names: Sequence[str], first: jax.Array | None = None) -> Fault:
    """Reads the fault off each leaf's squared norm, with no second pass over the gradients."""
    first = worst_leaf(squares) if first is None else first
    return Fault(
        first_bad_leaf=first,
        first_bad_path=jnp.asarray(encode_names(names))[first],
        nan_leaves=jnp.isnan(squares).sum(dtype=jnp.int32),
        inf_leaves=jnp.isinf(squares).sum(dtype=jnp.int32),
    )
