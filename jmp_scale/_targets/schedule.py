"""Following a program's loops and conditionals to the kernels that it launches."""

import dataclasses
import re
from collections.abc import Callable

from jmp_scale._targets.hlo import Computation, Instruction, Module

_NOT_KERNELS = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
    | {"add-dependency", "partition-id", "replica-id"}
)
_BOOKKEEPING = frozenset({"AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound"})
_BRANCHES = ("branch_computations", "true_computation", "false_computation")


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel, and how often it runs. Only a conditional's costliest branch is `counted`."""

    op: Instruction
    runs: int = 1
    counted: bool = True


@dataclasses.dataclass
class Launches:
    """The kernel launches of a computation, and how many branches and loops blur their totals."""

    launches: list[Launch] = dataclasses.field(default_factory=list)
    conditionals: int = 0
    unknown_loops: int = 0

    def add(self, inner: "Launches", trips: int = 1, counted: bool = True) -> None:
        for launch in inner.launches:
            self.launches.append(Launch(launch.op, launch.runs * trips, launch.counted and counted))
        self.conditionals += inner.conditionals
        self.unknown_loops += inner.unknown_loops


def schedule_of(
    module: Module, cost: Callable[[Instruction], float], body: Computation | None = None
) -> Launches:
    """Lists the launches. A conditional takes the branch whose kernels `cost` the most."""
    schedule = Launches()
    for op in (body or module.entry).instructions:
        if op.opcode == "while":
            trips = trip_count(module, op)
            schedule.unknown_loops += trips is None
            loop = schedule_of(module, cost, module.called(op, "body")[0])
            schedule.add(loop, 1 if trips is None else trips)
        elif op.opcode == "conditional":
            branches = [
                schedule_of(module, cost, branch) for branch in module.called(op, *_BRANCHES)
            ]
            costliest = max(
                branches, key=lambda b: sum(cost(x.op) * x.runs for x in b.launches if x.counted)
            )
            schedule.conditionals += 1
            for branch in branches:
                schedule.add(branch, counted=branch is costliest)
        elif op.opcode in ("call", "call-start", "async-start"):
            schedule.add(schedule_of(module, cost, module.called(op, "to_apply", "calls")[0]))
        elif _is_kernel(op):
            schedule.launches.append(Launch(op))
    return schedule


def _is_kernel(op: Instruction) -> bool:
    continues_async = op.opcode.endswith(("-done", "-update"))
    return not (continues_async or op.opcode in _NOT_KERNELS or op.call_target in _BOOKKEEPING)


def trip_count(module: Module, loop: Instruction) -> int | None:
    """A loop's fixed length. A GPU's compiler states it; on a TPU it is read from the counter."""
    stated = loop.find(r'"known_trip_count":\{"n":"(\d+)"')
    if stated:
        return int(stated)
    condition, body = module.called(loop, "condition", "body")
    test = _skip_copies(condition.root)
    if test.opcode != "compare" or test.find(r"direction=(\w+)") != "LT":
        return None
    first, last = _skip_copies(loop.operands[0]), body.root
    counter = _carry_index(test.operands[0])
    if counter is None or first.opcode != "tuple" or last.opcode != "tuple":
        return None

    def fixed(op: Instruction) -> int | None:
        """A constant, or a part of the carry that starts as one and never changes."""
        i = _carry_index(op)
        if i is not None and _carry_index(last.operands[i]) == i:
            op = first.operands[i]
        return _integer(op)

    advance = _skip_copies(last.operands[counter])
    steps = [fixed(x) for x in advance.operands if _carry_index(x) != counter]
    start, stop = _integer(first.operands[counter]), fixed(test.operands[1])
    if advance.opcode != "add" or len(steps) != 1 or not steps[0] or start is None or stop is None:
        return None
    return len(range(start, stop, steps[0]))


def _skip_copies(op: Instruction) -> Instruction:
    while op.opcode in ("copy", "copy-start", "copy-done", "bitcast"):
        op = op.operands[0]
    return op


def _carry_index(op: Instruction) -> int | None:
    """Which part of the loop's carry this is, if any."""
    op = _skip_copies(op)
    if op.opcode != "get-tuple-element" or op.operands[0].opcode != "parameter":
        return None
    return int(op.find(r"\bindex=(\d+)") or 0)


def _integer(op: Instruction) -> int | None:
    op = _skip_copies(op)
    return (
        int(op.arguments)
        if op.opcode == "constant" and re.fullmatch(r"-?\d+", op.arguments)
        else None
    )
