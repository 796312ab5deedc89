"""The matmuls whose format can be chosen, under names that an override matches exactly."""

import collections
import dataclasses
import functools
import glob
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jmp_scale._autocast.origins import Leaf
from jmp_scale._autocast.sites import Site
from jmp_scale._calibrate.call import CalibratedCall, Overrides
from jmp_scale._diagnose.interpreter import Location
from jmp_scale._diagnose.matmuls import matmuls_of
from jmp_scale._jaxpr.walk import Value, aval_of, size
from jmp_scale._matmul.ops import OPERATIONS
from jmp_scale._precision.recipes import FLOAT32, PASSES, PRESETS, Recipe, Role

# The levels of precision that a pass can have, from narrow to wide. They index `Tunable.recipes`.
POLICY, HALF, FULL = range(3)


class Gemm(NamedTuple):
    """One of the three matrix products that training needs for a matmul."""

    matmul: int  # An index into the result of `changed_matmuls`.
    pass_index: int  # An index into `PASSES`.


Mix = Mapping[Gemm, int]  # A level for each GEMM.


@dataclasses.dataclass(frozen=True)
class Tunable:
    """What one override selects: a matmul, or several that share a weight or cannot be told apart.

    Attributes:
      pattern: The override's key.
      module: Its scope or weight, for the user to read.
      line: Where its first matmul was written.
      flops: The operations in one pass.
      recipes: The recipe at each level: the policy's, then 16 bits, then float32.
      levels: The levels that are worth trying.
    """

    pattern: str
    module: str
    line: str
    flops: int
    recipes: tuple[Recipe, Recipe, Recipe]
    levels: tuple[int, ...]

    def format(self, pass_index: int, level: int) -> str:
        return self.recipes[level].products[pass_index].name


def _weight(site: Site) -> str:
    origin = site.place.origins[site.roles.index(Role.WEIGHT)]
    return origin.path if isinstance(origin, Leaf) else ""


def _patterns(sites: Sequence[Site], inputs: Sequence[Value]) -> Iterator[str]:
    """For each site, its weight, scope or number: the first that matches no other matmul."""

    @functools.cache
    def matched_by(name: str) -> list[Site]:
        return [site for site in sites if site.place.matches(glob.escape(name))]

    def share_a_format(site: Site, other: Site) -> bool:
        """All uses of a whole weight do, so that overrides fit an unrolled loop of any length."""
        side = other.roles.index(Role.WEIGHT)
        leaf = other.place.origins[side]
        return (
            isinstance(leaf, Leaf)
            and (leaf.path, other.recipe) == (_weight(site), site.recipe)
            and size(other.eqn.invars[side]) >= inputs[leaf.position].size
        )

    for site in sites:
        weight, scope = _weight(site), "/".join(site.place.scope)
        users = matched_by(weight) if weight else []
        if len(users) == 1 or (users and all(share_a_format(site, other) for other in users)):
            yield glob.escape(weight)
        elif scope and {x.place.number for x in matched_by(scope)} == {site.place.number}:
            yield glob.escape(scope)
        else:
            yield site.place.label


def _matmul(pattern: str, members: Sequence[tuple[Site, Location]]) -> Tunable:
    site, where = members[0]
    assert site.recipe
    dtypes = [aval_of(v).dtype for v in site.eqn.invars[:2]]
    is_narrow = all(dtype.itemsize < 4 for dtype in dtypes)
    half = PRESETS[dtypes[0].name if is_narrow else "bfloat16"]
    levels = [POLICY]
    if site.recipe.forward.name != half.forward.name:
        levels.append(HALF)
    if not is_narrow:  # If the operands and the result are narrow anyway, float32 changes nothing.
        levels.append(FULL)
    flops = (OPERATIONS[x.eqn.primitive.name].sizes(x.eqn).flops * x.repeats for x, _ in members)
    module = _weight(site) if pattern == glob.escape(_weight(site)) else where.module
    recipes = site.recipe, half, FLOAT32
    return Tunable(pattern, module, where.line, sum(flops), recipes, tuple(levels))


def changed_matmuls(call: CalibratedCall) -> list[Tunable]:
    """The matmuls that the policy changes, in program order."""
    found = matmuls_of(call.program, call.settings({}))
    members = collections.defaultdict(list)
    patterns = _patterns([each.site for each in found], call.program.inputs)
    for each, pattern in zip(found, patterns, strict=True):
        if each.site.recipe:
            members[pattern].append((each.site, each.where))
    return [_matmul(*item) for item in members.items()]


def overrides_for(matmuls: Sequence[Tunable], mix: Mix, has_gradient: bool) -> Overrides:
    """The `overrides` that give a mix. Without a gradient, the forward format serves all passes."""
    found: Overrides = {}
    for i, matmul in enumerate(matmuls):
        levels = [mix.get(Gemm(i, j * has_gradient), POLICY) for j in range(len(PASSES))]
        formats = {PASSES[j]: matmul.format(j, x) for j, x in enumerate(levels) if x != POLICY}
        if formats:
            found[matmul.pattern] = formats["forward"] if len(set(levels)) == 1 else formats
    return found
