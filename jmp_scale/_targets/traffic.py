"""The bytes that one kernel reads and writes."""

from collections.abc import Callable

from jmp_scale._targets.hlo import Array, Computation, Instruction, Module

Size = Callable[[Array], int]

_SLICES = frozenset({"slice", "dynamic-slice", "gather"})
_UPDATE = "dynamic-update-slice"


def results_of(op: Instruction) -> tuple[Array, ...]:
    """What a kernel writes: no scratch space, and for an asynchronous one, its final result."""
    if op.opcode.endswith(("-start", "-update")) and op.users:
        return results_of(op.users[0])
    if op.call_target.startswith(("__cublas", "__cudnn")) and len(op.results) > 1:
        last = op.results[-1]
        if last.dtype.endswith("int8") and len(last.shape) == 1:
            return op.results[:-1]
    return op.results


def kernel_bytes(module: Module, op: Instruction, size: Size = lambda array: array.nbytes) -> int:
    """A slice reads only what it takes, and an update in place writes only the update."""
    operands = dict.fromkeys(op.operands)
    read = sum(_share_read(module, op, x) * sum(map(size, x.results)) for x in operands)
    shares = _shares_written(module, op)
    written = sum(share * size(x) for share, x in zip(shares, results_of(op), strict=False))
    return round(read + written)


def _share_read(module: Module, user: Instruction, operand: Instruction) -> float:
    """How much of `operand` one instruction reads, from 0 to 1."""
    places = [i for i, x in enumerate(user.operands) if x is operand]
    bodies = module.called(user, "calls")
    if bodies:
        body = bodies[0]
        return min(1.0, sum(_share_used(module, body, body.parameters[i]) for i in places))
    if places == [0] and user.opcode.removesuffix("-start") in _SLICES:
        return min(1.0, results_of(user)[0].size / max(operand.results[0].size, 1))
    return 0.0 if places == [0] and user.opcode == _UPDATE else 1.0


def _share_used(module: Module, body: Computation, value: Instruction) -> float:
    """How much of a value inside a fusion is needed."""
    shares = (
        _share_used(module, body, user)
        if user.opcode == "bitcast"
        else _share_read(module, user, value)
        for user in value.users
    )
    return 1.0 if value is body.root else min(1.0, sum(shares))


def _shares_written(module: Module, op: Instruction) -> list[float]:
    """How much of each result an instruction writes."""
    bodies = module.called(op, "calls")
    if bodies:
        return _shares_written(module, bodies[0].root)
    if op.opcode in ("tuple", "bitcast"):
        return [share for x in op.operands for share in _shares_written(module, x)]
    if op.opcode == _UPDATE:
        return [op.operands[1].results[0].size / max(op.results[0].size, 1)]
    return [1.0] * len(results_of(op))
