"""The ways to trade time for memory, and what they mean for one body of a program."""

import dataclasses
from typing import NamedTuple

from jmp_scale._jaxpr.walk import Var


class Choices(NamedTuple):
    """One plan for a whole function. The defaults give the plan without a budget.

    Attributes:
      recomputed: How many matmuls and attentions run again in the backward pass, cheapest first.
      narrow: Whether the residual stream is carried in bfloat16.
      group: How many unrolled layers share one saved input.
      loss_split: How many parts each chunk of a loss is cut into.
      tiles: How many tiles of tokens each MLP runs in.
      host: Whether the layers' inputs wait in the host's memory.
      nested: Whether a scan over layers is run as two loops, which keeps fewer inputs.
      batch_tiles: How many tiles of examples the whole function runs in.
    """

    recomputed: int = 0
    narrow: bool = False
    group: int = 1
    loss_split: int = 1
    tiles: int = 1
    host: bool = False
    nested: bool = False
    batch_tiles: int = 1


@dataclasses.dataclass(frozen=True)
class Saving:
    """What the choices mean for one body. Equations are given by their positions in it.

    Attributes:
      recomputed: The matmuls and attentions that run again in the backward pass.
      starts: The equations at which a layer, or a group of layers, starts.
      narrow: The float32 variables that pass from layer to layer in bfloat16.
      host: Whether a recomputed layer's inputs wait in the host's memory.
      inner_length: For the body of a scan, the length of the inner of two nested loops, or 0.
    """

    recomputed: frozenset[int] = frozenset()
    starts: frozenset[int] = frozenset()
    narrow: frozenset[Var] = frozenset()
    host: bool = False
    inner_length: int = 0
