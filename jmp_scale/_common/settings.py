"""Checks on settings that users pass, stored or wrote."""

import difflib
from collections.abc import Collection, Mapping, Sequence


def check_keys(what: str, given: object, known: Collection[str], *, required: bool = False) -> None:
    """Raises for an unknown key, naming the nearest, and if `required` for a missing one."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict, got {type(given).__name__}.")
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), list(known), n=1, cutoff=0)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"{what} has the unknown key {key!r}.{hint}")
    if required and (missing := [key for key in known if key not in given]):
        raise ValueError(f"{what} lacks {missing}. It is truncated: use an intact copy.")


def check_version(what: str, version: object, newest: int) -> None:
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise ValueError(f"{what} has no valid 'version'. It is truncated, or something else.")
    if version > newest:
        raise ValueError(
            f"{what} has version {version}, but this release reads up to {newest}. Upgrade "
            "jmp_scale."
        )


def as_names(names: str | Sequence[str], argument: str) -> tuple[str, ...]:
    """Accepts one string or several."""
    found = tuple(names) if isinstance(names, list | tuple | set | frozenset) else (names,)
    if not all(isinstance(name, str) and name for name in found):
        raise TypeError(f"{argument} must be a non-empty string or a list of them, got {names!r}.")
    return found  # type: ignore[return-value]
