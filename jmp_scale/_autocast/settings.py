"""The checked options of one `autocast`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from jax.typing import DTypeLike

from jmp_scale._common.settings import as_names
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


class Passes(NamedTuple):
    """An override for some of a matmul's passes. None keeps the policy's."""

    forward: Product | None = None
    input_grad: Product | None = None
    weight_grad: Product | None = None


Override = Recipe | Passes | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """A recipe of None stands for float32."""

    recipe: Recipe | None
    overrides: tuple[tuple[str, Override], ...]
    exempt: tuple[str, ...]
    recompute: Recompute
    keep: tuple[str, ...]
    fuse: Fuse

    @property
    def uses_paths(self) -> bool:
        return bool(self.overrides or self.exempt)

    @property
    def within_checkpoint(self) -> Recompute:
        return "off" if self.recompute == "off" else "elementwise"

    @property
    def within_rule(self) -> "Settings":
        """A user's derivative rule says what is saved, and must round as its function does."""
        return dataclasses.replace(self, recompute="off", fuse="off")


def _preset(given: Format) -> Recipe:
    return PRESETS.get(
        format_of(given) if isinstance(given, Policy) else format_name(given), FLOAT32
    )


def _by_pass(given: Mapping[str, Format]) -> dict[str, Recipe]:
    if not given or not set(given) <= set(PASSES):
        raise ValueError(f"Name one or more of the passes {PASSES}, got {list(given)}.")
    return {name: _preset(value) for name, value in given.items()}


def check_recompute(recompute: str) -> None:
    if recompute not in get_args(Recompute):
        raise ValueError(f"recompute must be one of {get_args(Recompute)}, got {recompute!r}.")


def check_margin(margin: int) -> None:
    if isinstance(margin, bool) or not isinstance(margin, int) or not 0 <= margin <= 24:
        raise ValueError(f"margin must be a whole number of bits from 0 to 24, got {margin!r}.")


def make_settings(
    policy: Policy,
    per_matmul_scale: bool,
    margin: int,
    overrides: Mapping[str, Format | Mapping[str, Format]] | None,
    recompute: Recompute,
    keep: str | Sequence[str],
    fuse: Fuse = "auto",
) -> Settings:
    check_recompute(recompute)
    if fuse not in get_args(Fuse):
        raise ValueError(f"fuse must be one of {get_args(Fuse)}, got {fuse!r}.")
    if not isinstance(overrides, Mapping | None):
        raise TypeError(
            f"overrides must map paths to dtypes, as {{'head': 'float32'}}, got {overrides!r}."
        )
    rules: dict[str, Recipe | dict[str, Recipe]] = {}
    recipes = [_preset(policy)]
    for pattern, given in (overrides or {}).items():
        try:
            rule = _by_pass(given) if isinstance(given, Mapping) else _preset(given)
            rules[as_names(pattern, "A key of overrides")[0]] = rule
        except ValueError as error:
            raise ValueError(f"overrides[{pattern!r}]: {error}") from None
        recipes += rule.values() if isinstance(rule, dict) else [rule]
    check_margin(margin)
    per_matmul_scale = per_matmul_scale or policy.per_matmul_scale
    if margin and not per_matmul_scale and not any(recipe.scaled for recipe in recipes):
        raise ValueError("margin needs scaled operands: use float8, or per_matmul_scale=True.")
    if margin > (most := min(map(largest_margin, recipes), default=margin)):
        raise ValueError(f"margin={margin} leaves the format almost no range. Use {most} or less.")
    if keep and recompute == "off":
        raise ValueError("keep has no effect with recompute='off', which keeps everything.")
    scaled = lambda recipe: with_scaling(recipe, bool(per_matmul_scale), margin)
    whole = lambda recipe: None if recipe == FLOAT32 else scaled(recipe)

    def override(rule: Recipe | dict[str, Recipe]) -> Override:
        if isinstance(rule, Recipe):
            return whole(rule)
        return Passes(**{name: getattr(scaled(recipe), name) for name, recipe in rule.items()})

    return Settings(
        recipe=whole(_preset(policy)),
        overrides=tuple((pattern, override(rule)) for pattern, rule in rules.items()),
        exempt=tuple(policy.exempt),
        recompute=recompute,
        keep=as_names(keep, "keep"),
        fuse=fuse,
    )
