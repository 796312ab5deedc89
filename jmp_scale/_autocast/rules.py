"""Choosing the recipe of one matmul from its place, operands and shape."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jmp_scale._autocast.origins import Kind, Leaf, Origin, Place
from jmp_scale._autocast.settings import Passes, Settings
from jmp_scale._common.trees import path_matches
from jmp_scale._fusion.search import UNTOUCHED
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Eqn, aval_of
from jmp_scale._matmul.ops import OPERATIONS
from jmp_scale._precision.recipes import FLOAT32, PRESETS, Recipe, Role, with_scaling

FULL_PRECISION = "full_precision"  # The named scope that switches autocast off.
_LEAST_8_BIT_DIMENSION = 16
_TILE = 8  # No matrix unit takes a shorter side.
_LEARNED_CHANNELS = 16  # A depthwise layer has at least so many, and an image filter fewer.
# A one-hot matmul on a table of at least this width and size is an embedding or an expert dispatch.
_LEAST_WIDTH, _LARGE_TABLE = 32, 2**15


class Left(enum.StrEnum):
    """The reasons for leaving a matmul alone on which other code acts."""

    ALREADY_REDUCED = "already reduced"
    REQUESTED = "its precision was asked for"
    INNER = "inner autocast"


class Decision(NamedTuple):
    recipe: Recipe | None  # None keeps the matmul's own dtypes.
    reason: str
    exact: bool = False  # Whether it must then be true float32, and not the platform's default.
    is_overridden: bool = False


class _Likeness(enum.IntEnum):
    """How much an operand looks like a weight."""

    ACTIVATION = 0
    UNKNOWN = 1
    ARGUMENT = 2
    NAMED_ARGUMENT = 3


def _weight_likeness(origin: Origin) -> _Likeness:
    if isinstance(origin, Leaf):
        return _Likeness.NAMED_ARGUMENT if origin.is_named else _Likeness.ARGUMENT
    return _Likeness.ACTIVATION if isinstance(origin, Kind) else _Likeness.UNKNOWN


def left_role(place: Place) -> Role:
    """The role of the left operand. Most layers compute `x @ w`, but some compute `w @ x`."""
    left, right = map(_weight_likeness, place.origins[:2])
    is_clear = left is _Likeness.NAMED_ARGUMENT or right is _Likeness.ACTIVATION
    return Role.WEIGHT if left > right and is_clear else Role.INPUT


def _asks_for_precision(eqn: Eqn) -> bool:
    default = (None, (lax.Precision.DEFAULT,) * 2, lax.DotAlgorithmPreset.DEFAULT)
    return eqn.params["precision"] not in default


def decide(eqn: Eqn, place: Place, settings: Settings) -> Decision:
    """Chooses the recipe. The matmul's dtypes come first, then `full_precision`, then overrides."""
    dtypes = [aval_of(v).dtype for v in eqn.invars[:2]]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return Decision(None, "not real floating point")
    widest = max(dtype.itemsize for dtype in dtypes)
    if widest > 4:
        return Decision(None, "float64")
    # The recipe that the matmul has already, if the model is written in a narrow dtype.
    written = PRESETS.get(dtypes[0].name, PRESETS["bfloat16"]) if widest < 4 else None
    if widest == 1 or (written and FULL_PRECISION in place.scope):
        return Decision(None, Left.ALREADY_REDUCED)
    if FULL_PRECISION in place.scope:
        return Decision(None, FULL_PRECISION, exact=True)
    recipe, reason, exact, is_overridden = _by_override_or_policy(eqn, place, settings, written)
    if written and recipe in (None, written):
        return Decision(None, Left.ALREADY_REDUCED)
    if recipe is None or (recipe == FLOAT32 and not written):
        return Decision(None, reason, exact, is_overridden)
    if _asks_for_precision(eqn):
        return Decision(
            None, Left.ALREADY_REDUCED if written and not is_overridden else Left.REQUESTED
        )
    can_underflow = recipe.forward.bytes == 2 and jnp.finfo(recipe.element).nexp < 8
    if place.escapes_loss_scale and can_underflow and not recipe.scaled:
        recipe, reason = with_scaling(recipe, True, 0), f"{reason}; no loss scale reaches it"
    recipe = OPERATIONS[eqn.primitive.name].adapt(recipe, eqn, left_role(place))
    return Decision(recipe, reason, is_overridden=is_overridden)


def _by_override_or_policy(
    eqn: Eqn, place: Place, settings: Settings, written: Recipe | None
) -> Decision:
    matches = (rule for rule in reversed(settings.overrides) if place.matches(rule[0]))
    match = next(matches, None)
    if match is None:
        return _by_policy(eqn, place, settings, written)
    pattern, override = match
    if isinstance(override, Passes):
        kept = (_by_policy(eqn, place, settings, written).recipe or written or FLOAT32).products
        override = FLOAT32.with_products(a or b for a, b in zip(override, kept, strict=True))
    recipe = override or FLOAT32
    if eqn.primitive.name == p.CONVOLUTION and recipe.in_16_bits().products != recipe.products:
        return _widened(recipe, "convolution")
    return Decision(recipe, f"override {pattern!r}", exact=True, is_overridden=True)


def _by_policy(eqn: Eqn, place: Place, settings: Settings, written: Recipe | None) -> Decision:
    if any(path_matches(pattern, path) for pattern in settings.exempt for path in place.paths):
        return Decision(None, "exempt in the policy", exact=True)
    recipe = settings.recipe
    if recipe is None:
        return Decision(None, "policy")
    reason = _gains_nothing(eqn, place) or _needs_precision(eqn, place) or place.arithmetic
    if reason:
        return Decision(None, reason, exact=True)
    if recipe.forward.bytes == 1 and (obstacle := _unfit_for_8_bits(eqn, place, recipe)):
        return Decision(written, Left.ALREADY_REDUCED) if written else _widened(recipe, obstacle)
    return Decision(recipe, "policy")


def may_round_table(place: Place, settings: Settings) -> bool:
    """Whether a lookup reads a weight that the policy, with nothing against it, has in bfloat16."""
    patterns = (*settings.exempt, *(pattern for pattern, _ in settings.overrides))
    is_named = any(place.matches(x) for x in patterns if x != place.label)
    is_free = not is_named and FULL_PRECISION not in place.scope and settings.fuse != UNTOUCHED
    is_bfloat16 = settings.recipe is not None and settings.recipe.in_16_bits().element == "bfloat16"
    return is_free and is_bfloat16 and isinstance(place.origins[0], Leaf)


def _widened(recipe: Recipe, obstacle: str) -> Decision:
    narrowest = min(recipe.products, key=lambda product: product.bytes)
    return Decision(recipe.in_16_bits(), f"not {narrowest.name.split('_')[0]}: {obstacle}")


def _gains_nothing(eqn: Eqn, place: Place) -> str | None:
    """The reason why matrix units cannot speed this matmul up, if there is one."""
    groups, rows, depth, columns = OPERATIONS[eqn.primitive.name].sizes(eqn)
    if eqn.primitive.name == p.CONVOLUTION:
        channels = aval_of(eqn.invars[1]).shape[eqn.params["dimension_numbers"].rhs_spec[1]]
        # A depthwise layer gains no arithmetic either, but moves half the bytes.
        if groups >= _LEARNED_CHANNELS and isinstance(place.origins[1], Leaf):
            return None
        if channels == 1 and columns < _TILE:
            return "single-channel filter"
    elif depth == 1:
        return "outer product"
    elif rows == columns == 1:
        return "inner product"
    return f"contraction under {_TILE}" if depth < _TILE else None


def _needs_precision(eqn: Eqn, place: Place) -> str | None:
    """The reason why rounding would change what the result means, if float32 costs little."""
    if eqn.primitive.name == p.CONVOLUTION:
        return None
    _, rows, depth, columns = OPERATIONS[eqn.primitive.name].sizes(eqn)
    left, right = place.origins[:2]
    if Kind.DISCRETE in (left, right):
        picked, width = (right, columns) if left is Kind.DISCRETE else (left, rows)
        is_large = width >= _LEAST_WIDTH and depth * width >= _LARGE_TABLE
        if picked in (Kind.DISCRETE, Kind.LOGARITHM) or not is_large:
            return "selection or index arithmetic"
    return None


def _is_layer(eqn: Eqn, place: Place, batch: int) -> bool:
    """Whether this multiplies by a weight, or by one for each expert, and is not attention."""
    if eqn.primitive.name == p.RAGGED_DOT:
        return True
    left, right = place.origins[:2]
    if batch <= 1:
        return bool(place.paths) or not (isinstance(left, Kind) and isinstance(right, Kind))
    # Keys and values can be arguments too, as in a cache. The softmax shows that it is attention.
    is_attention = any(place.near_softmax) or Kind.PROBABILITY in (left, right)
    is_square = isinstance(left, Leaf) and left == right
    return bool(place.paths) and not is_attention and not is_square


def _unfit_for_8_bits(eqn: Eqn, place: Place, recipe: Recipe) -> str | None:
    if eqn.primitive.name == p.CONVOLUTION:
        return "convolution"
    if Kind.DISCRETE in place.origins[:2]:
        return "selection"
    batch, *sizes = OPERATIONS[eqn.primitive.name].sizes(eqn)
    if not _is_layer(eqn, place, batch):
        return "attention or batched"
    if recipe.has_wide_head and any(place.near_softmax):
        return "a head"
    if min(sizes) < _LEAST_8_BIT_DIMENSION:
        return f"a dimension under {_LEAST_8_BIT_DIMENSION}"
    return None
