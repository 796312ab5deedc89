"""The checked options of one `autocast`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from jmp_scale._common.settings import as_names
from jmp_scale._precision.formats import number_format
from jmp_scale._precision.policy import Policy

Recompute = Literal["elementwise", "matmuls", "off"]


@dataclasses.dataclass(frozen=True)
class Settings:
    compute: str
    per_matmul_scale: bool
    margin: int
    overrides: tuple[tuple[str, str], ...]
    exempt: tuple[str, ...]
    recompute: str
    keep: tuple[str, ...]

    @property
    def uses_paths(self) -> bool:
        return bool(self.overrides or self.exempt)


def _format_name(dtype: Any) -> str:
    described = number_format(dtype.compute_dtype if isinstance(dtype, Policy) else dtype)
    return described.name if described.reduced else "float32"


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
    overrides: Mapping[str, Any] | None,
    recompute: str,
    keep: str | Sequence[str],
) -> Settings:
    check_recompute(recompute)
    if not isinstance(overrides, Mapping | None):
        raise TypeError(
            f"overrides must map paths to dtypes, as {{'head': 'float32'}}, got {overrides!r}."
        )
    rules = []
    for pattern, dtype in (overrides or {}).items():
        try:
            rules.append((*as_names(pattern, "A key of overrides"), _format_name(dtype)))
        except ValueError as error:
            raise ValueError(f"overrides[{pattern!r}]: {error}") from None
    compute = _format_name(policy)
    check_margin(margin)
    names = [compute, *(name for _, name in rules)]
    if margin and not per_matmul_scale and not any(name.startswith("float8") for name in names):
        raise ValueError("margin needs scaled operands: use float8, or per_matmul_scale=True.")
    if margin > 8 and "float8_e4m3fn" in names:
        raise ValueError(f"margin={margin} leaves float8 almost no range. Use 8 or less.")
    if keep and recompute == "off":
        raise ValueError("keep has no effect with recompute='off', which keeps everything.")
    return Settings(
        compute=compute,
        per_matmul_scale=bool(per_matmul_scale),
        margin=margin,
        overrides=tuple(rules),  # type: ignore[arg-type]
        exempt=tuple(policy.exempt),
        recompute=recompute,
        keep=as_names(keep, "keep"),
    )
