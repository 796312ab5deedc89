"""The checked options of one `autocast`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from jax.typing import DTypeLike

from jmp_scale._common.settings import as_names
from jmp_scale._fusion.search import UNTOUCHED
from jmp_scale._memory.residuals import Keeping
from jmp_scale._memory.sizes import Size, as_bytes
from jmp_scale._precision.policy import Policy, format_of
from jmp_scale._precision.recipes import (
    FLOAT32,
    PASSES,
    PRESETS,
    Product,
    Recipe,
    format_name,
    largest_margin,
    with_scaling,
)

Recompute = Literal["elementwise", "matmuls", "off"]
Fuse = Literal["auto", "portable", "cudnn", "off"]
Format = Policy | DTypeLike
Overrides = Mapping[str, Format | Mapping[str, Format]]  # As the user gives them.


class Passes(NamedTuple):
    """An override for some of a matmul's passes. None keeps the policy's."""

    forward: Product | None = None
    input_grad: Product | None = None
    weight_grad: Product | None = None


Override = Recipe | Passes | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `autocast`. Here and in an override, a recipe of None stands for float32."""

    recipe: Recipe | None
    overrides: tuple[tuple[str, Override], ...]
    exempt: tuple[str, ...]
    recompute: Recompute
    keep: tuple[str, ...]
    fuse: str
    memory: int | None = None
    loss_split: int = 1  # This and the next are chosen for the budget: see `Choices`.
    tiles: int = 1

    @property
    def keeping(self) -> Keeping:
        return Keeping(self.recipe, self.recompute, self.keep)

    @property
    def uses_paths(self) -> bool:
        return bool(self.overrides or self.exempt)

    @property
    def within_checkpoint(self) -> "Settings":
        """A user's checkpoint already computes its matmuls twice, so we do not add a third time."""
        return (
            self if self.recompute == "off" else dataclasses.replace(self, recompute="elementwise")
        )

    @property
    def within_rule(self) -> "Settings":
        """A user's derivative rule chooses its own residuals, and must round like its function."""
        return dataclasses.replace(self, recompute="off", fuse=UNTOUCHED)


def _recipe_of(given: Format) -> Recipe:
    if not isinstance(given, Policy):
        return PRESETS.get(format_name(given), FLOAT32)
    return with_scaling(PRESETS.get(format_of(given), FLOAT32), given.per_matmul_scale, 0)


def _parse_override(
    pattern: str, given: Format | Mapping[str, Format]
) -> dict[str, Recipe] | Recipe:
    """One recipe for the whole matmul, or one for each pass that is named."""
    try:
        if not isinstance(given, Mapping):
            return _recipe_of(given)
        if not given or not set(given) <= set(PASSES):
            raise ValueError(f"Name one or more of the passes {PASSES}, got {list(given)}.")
        return {name: _recipe_of(value) for name, value in given.items()}
    except ValueError as error:
        raise ValueError(f"overrides[{pattern!r}]: {error}") from None


def check_margin(margin: int) -> None:
    if isinstance(margin, bool) or not isinstance(margin, int) or not 0 <= margin <= 24:
        raise ValueError(f"margin must be a whole number of bits from 0 to 24, got {margin!r}.")


def _check_margin_suits(margin: int, recipes: Sequence[Recipe], per_matmul_scale: bool) -> None:
    check_margin(margin)
    if margin and not per_matmul_scale and not any(recipe.scaled for recipe in recipes):
        raise ValueError("margin needs scaled operands: use float8, or per_matmul_scale=True.")
    if margin > (most := min(map(largest_margin, recipes))):
        raise ValueError(f"margin={margin} leaves the format almost no range. Use {most} or less.")


def make_settings(
    policy: Policy,
    per_matmul_scale: bool,
    margin: int,
    overrides: Overrides | None,
    recompute: Recompute,
    keep: str | Sequence[str],
    fuse: Fuse = "auto",
    memory: Size | None = None,
) -> Settings:
    """Checks the arguments of `autocast`, and turns their formats into recipes."""
    if recompute not in get_args(Recompute):
        raise ValueError(f"recompute must be one of {get_args(Recompute)}, got {recompute!r}.")
    if fuse not in get_args(Fuse):
        raise ValueError(f"fuse must be one of {get_args(Fuse)}, got {fuse!r}.")
    if keep and recompute == "off":
        raise ValueError("keep has no effect with recompute='off', which keeps everything.")
    if memory is not None and recompute == "off":
        raise ValueError("memory cannot be held with recompute='off'. Leave recompute out.")
    if not isinstance(overrides, Mapping | None):
        raise TypeError(
            f"overrides must map paths to dtypes, as {{'head': 'float32'}}, got {overrides!r}."
        )
    parsed = {
        as_names(pattern, "A key of overrides")[0]: _parse_override(pattern, given)
        for pattern, given in (overrides or {}).items()
    }
    recipes = [_recipe_of(policy)]
    for rule in parsed.values():
        recipes += rule.values() if isinstance(rule, dict) else [rule]
    per_matmul_scale = bool(per_matmul_scale) or policy.per_matmul_scale
    _check_margin_suits(margin, recipes, per_matmul_scale)

    def scaled(recipe: Recipe) -> Recipe:
        return with_scaling(recipe, per_matmul_scale, margin)

    def for_all_passes(recipe: Recipe) -> Recipe | None:
        return None if recipe == FLOAT32 else scaled(recipe)

    def as_override(rule: Recipe | dict[str, Recipe]) -> Override:
        if isinstance(rule, Recipe):
            return for_all_passes(rule)
        return Passes(**{name: getattr(scaled(recipe), name) for name, recipe in rule.items()})

    return Settings(
        recipe=for_all_passes(_recipe_of(policy)),
        overrides=tuple((pattern, as_override(rule)) for pattern, rule in parsed.items()),
        exempt=tuple(policy.exempt),
        recompute=recompute,
        keep=as_names(keep, "keep"),
        fuse=fuse,
        memory=None if memory is None else as_bytes(memory),
    )
