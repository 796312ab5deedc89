"""Finding the quickest choices that stay within a budget, by asking a model what each costs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jmp_scale._memory.choices import Choices
from jmp_scale._memory.footprint import Footprint

_MOST_PARTS = 64


class Room(NamedTuple):
    """What there is to choose in a function.

    Attributes:
      kernels: How many matmuls and attentions could run again.
      layers: The length of its longest run of unrolled layers.
      may_narrow: Whether the policy allows a bfloat16 stream.
      batch_tiles: The numbers of tiles that its examples can be cut into, from the least.
    """

    kernels: int
    layers: int
    may_narrow: bool
    batch_tiles: Sequence[int]


def _tighter(choices: Choices, room: Room) -> Iterator[Choices]:
    """The choices that go one step further."""
    if choices.loss_split < _MOST_PARTS:
        yield choices._replace(loss_split=2 * choices.loss_split)
    if choices.tiles < _MOST_PARTS:
        yield choices._replace(tiles=max(4, 2 * choices.tiles))
    if choices.tiles == 1:  # A few tiles may cost more in float32 sums than they save.
        yield choices._replace(tiles=16)
    for group in {choices.group + 1, 2 * choices.group}:
        if group < room.layers:
            yield choices._replace(group=group)
    for count in [n for n in room.batch_tiles if n > choices.batch_tiles][:2]:
        yield choices._replace(batch_tiles=count)
    yield choices._replace(host=True)
    yield choices._replace(nested=True)


def _looser(choices: Choices) -> Iterator[Choices]:
    for name in ("nested", "host", "tiles", "group", "loss_split", "batch_tiles"):
        if getattr(choices, name) != Choices._field_defaults[name]:
            yield choices._replace(**{name: Choices._field_defaults[name]})


def search(cost: Callable[[Choices], Footprint], room: Room, budget: int) -> Choices:
    """The quickest choices that were found to fit, or the smallest if none does."""
    cost = functools.cache(cost)
    fits = lambda choices: cost(choices).peak <= budget
    if fits(Choices()):
        return Choices()

    def with_least_recomputed(choices: Choices) -> Choices:
        low, high = 0, choices.recomputed
        while high - low > room.kernels // 64:  # Among very many, a few more cost nothing.
            middle = (low + high) // 2
            if fits(choices._replace(recomputed=middle)):
                high = middle
            else:
                low = middle + 1
        return choices._replace(recomputed=high)

    def gain(old: Choices, new: Choices) -> float:
        """The bytes over the budget that a step removes, for each second that it adds."""
        removed = cost(old).excess(budget) - cost(new).excess(budget)
        return removed / max(cost(new).seconds - cost(old).seconds, 1e-3 * cost(old).seconds, 1e-12)

    # Tiles of examples alone compute nothing twice.
    plain = Choices()
    for count in room.batch_tiles:
        if fits(plain) or cost(Choices(batch_tiles=count)).peak > cost(plain).peak:
            break
        plain = Choices(batch_tiles=count)
    best = Choices(room.kernels, room.may_narrow)
    if fits(plain) and not fits(best):
        return plain
    tried = [plain, best]
    while not fits(best):
        step = max(_tighter(best, room), key=functools.partial(gain, best))
        if cost(step).excess(budget) > 0.99 * cost(best).excess(budget):
            return min(tried, key=lambda choices: cost(choices).peak)
        best = step
        tried.append(best)

    seconds = lambda choices: cost(choices).seconds
    for _ in Choices._fields:  # A later step may have made an earlier one needless.
        best = min([best, *filter(fits, _looser(best))], key=seconds)
    best = with_least_recomputed(best)
    # Smaller chunks of the loss cost little, and may make room to keep one more result.
    while best.recomputed and best.loss_split < _MOST_PARTS:
        other = best._replace(recomputed=best.recomputed - 1, loss_split=2 * best.loss_split)
        if not fits(other) or seconds(with_least_recomputed(other)) >= seconds(best):
            break
        best = with_least_recomputed(other)
    return min(filter(fits, (plain, best)), key=seconds)
