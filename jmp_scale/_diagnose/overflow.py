"""`explain_overflow`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.report import Report, printable
from jmp_scale._common.trees import PyTree
from jmp_scale._diagnose import remedies
from jmp_scale._diagnose.blame import FAULT, Blame, Tracker, bad_values, blame_argument, describe
from jmp_scale._diagnose.interpreter import Interpreter, Location, Tagged
from jmp_scale._diagnose.matmuls import matmuls_of
from jmp_scale._diagnose.program import TracedLoss, producer, trace_loss, trace_without_autocast
from jmp_scale._diagnose.reference import Reference, norm
from jmp_scale._diagnose.trained import Argnums, is_masked
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._precision.recipes import NAMED
from jmp_scale._scaling.finite import all_finite
from jmp_scale._scaling.lookup import current_scale, find_guard, instances
from jmp_scale._scaling.state import LossScaleState

Cause = Literal["loss_scale", "precision", "input", "float32"]


@dataclasses.dataclass(frozen=True)
class OverflowReport(Report):
    """What `explain_overflow` returns. If `finite` is true, the fields on the fault are empty.

    Attributes:
      finite: Whether the loss and the gradients are finite.
      loss_scale: The loss scale that was tried.
      location: The `file:line` in your code of the operation that made the first bad value.
      scope: Its module path or named scope. Where there is none, the path of the nearest weights.
      phase: The pass that it is in: `"forward"` or `"backward"`.
      operation: What it is, such as `"exp"` or `"cast to float16"`.
      iterations: The index in each enclosing scan or while loop, outermost first.
      inputs: The type and range of each of the operation's inputs.
      result: The type and range of its result.
      cause: `"input"` if the data is not finite, `"loss_scale"` if a lower scale cures it,
        `"precision"` if running in float32 cures it, or `"float32"` if it happens in float32 too.
      remedy: What to do. A scale, a policy or a part to keep in float32 is named only if it was
        tried and worked.
      depth: The index in each enclosing scan over layers, outermost first.
      matmuls: The matmuls whose rounding causes the fault. They may come well before `location`.
    """

    finite: bool
    loss_scale: float
    location: str | None = None
    scope: str | None = None
    phase: str | None = None
    operation: str | None = None
    iterations: tuple[int, ...] = ()
    inputs: tuple[str, ...] = ()
    result: str | None = None
    cause: Cause | None = None
    remedy: str | None = None
    depth: tuple[int, ...] = ()
    matmuls: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.finite:
            text = f"All clear: the loss and its gradients are finite at scale {self.loss_scale:g}."
            return f"{text} {self.remedy}" if self.remedy else text
        rows = [
            ("at", self.location),
            ("scope", self.scope),
            ("depth", ", ".join(map(str, self.depth))),
            ("operation", self.operation),
            ("iteration", ", ".join(map(str, self.iterations)) * (self.iterations != self.depth)),
            *(("input", text) for text in self.inputs),
            ("result", self.result),
            *(("matmul", text) for text in self.matmuls),
            ("remedy", self.remedy),
        ]
        lines = (f"  {key:<10} {printable(value)}" for key, value in rows if value)
        title = (
            f"The first bad value is born in the {self.phase} pass, at scale {self.loss_scale:g}."
        )
        return "\n".join([title, *lines])


def _origin_key(blame: Blame) -> object:
    """Identifies an operation across two programs that were traced from the same code."""
    return blame.where and (blame.where.line, blame.where.scope, blame.where.eqn.primitive)


def _largest_finite_scale(program: TracedLoss, scale: float) -> float | None:
    jaxpr = program.value_and_grad
    run = jax.jit(lambda consts, *args: all_finite(jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *args)))
    lower = (2.0**n for n in range(math.ceil(math.log2(scale)) - 1, -1, -1))
    return next((s for s in lower if run(jaxpr.consts, jnp.float32(s), *program.inputs)), None)


class _Verdict(NamedTuple):
    cause: Cause
    remedy: str
    matmuls: tuple[str, ...] = ()


def _verdict(
    given: TracedLoss, plain: TracedLoss, blame: Blame, phase: str, scale: float
) -> _Verdict:
    if blame.argument:
        advice = f"Bad input data: {blame.argument} is not finite. Fix it where it is made."
        return _Verdict("input", advice)
    if phase == "backward" and (lower := _largest_finite_scale(given, scale)):
        advice = (
            f"Use a lower scale: it is finite at {lower:g}, which a dynamic scale finds by itself."
        )
        return _Verdict("loss_scale", advice)
    loss, *grads = plain.interpret(Interpreter.in_float32())
    if not any(map(bad_values, [loss, *grads])):
        reference = Reference(grads)
        advice, matmuls = remedies.keep_in_float32(given, reference, scale)
        other = remedies.other_policy(given, plain, reference, scale)
        return _Verdict("precision", f"It is finite in float32. {advice} {other}".strip(), matmuls)
    if blame.from_mask:
        advice = (
            "An infinite mask or constant became NaN, as when a whole row is masked; it would in "
            "float32 too. Use jnp.finfo(x.dtype).min, and note that -1e9 is -inf in float16."
        )
    elif blame.where and blame.where.eqns and blame.where.eqn.primitive.name == "gather":
        advice = "An index, such as a label of -100, is out of range, and reads as NaN."
    else:
        advice = (
            "float32 has this fault too, so no scale or precision will cure it. Guard the "
            "operation's inputs, and remember that jnp.where evaluates both sides."
        )
    return _Verdict("float32", advice)


def _note_on_masks(program: TracedLoss, grads: list[Tagged], state: PyTree) -> str:
    """A mask inside the optimizer comes after the check, so a frozen weight can cause a skip."""
    pairs = zip(program.trained, grads, strict=True)
    paths = [program.paths[i] for i, grad in pairs if bad_values(grad.value)]
    if not paths or not all(is_masked(path, state) for path in paths):
        return ""
    return (
        f"Only weights that the optimizer masks have bad gradients, first {paths[0]}, but the step "
        "is still skipped. If they are frozen, put jax.lax.stop_gradient on them: the other "
        "gradients are finite. Otherwise: "
    )


def _norm_overflow(program: TracedLoss, grads: list[Tagged], scale: float) -> OverflowReport | None:
    """Gradients can be finite and still have the step skipped, if their squared norm is not."""
    norms = [norm(x.value) for x in grads]
    limit = math.sqrt(jnp.finfo(jnp.result_type(jnp.float32, *(x.value for x in grads))).max)
    if math.hypot(*norms) <= limit * min(scale, 1):
        return None
    i = int(np.argmax(norms))
    eqn = producer(program.value_and_grad, program.value_and_grad.jaxpr.outvars[1 + i])
    where, is_scale = Location((eqn,) if eqn else ()), math.hypot(*norms) / scale <= limit
    name = program.names[program.trained[i]]
    advice = "Use a lower scale." if is_scale else "The run has diverged, as it would in float32."
    return OverflowReport(
        finite=False,
        loss_scale=scale,
        location=where.line,
        scope=where.scope,
        phase="backward",
        operation="the gradient norm",
        inputs=(describe(grads[i].value),),
        cause="loss_scale" if is_scale else "float32",
        remedy=f"The gradient of {name} is finite, but its square is not. {advice}",
    )


def _all_clear(state: PyTree, scale: float) -> OverflowReport:
    """After a skip the state has already backed off, and may no longer show the overflow."""
    if instances(state, LossScaleState):
        tally = find_guard(state).tally
        before = float(np.ravel(tally.previous_scale)[0])
        if before > scale:
            remedy = (
                f"But the last step was skipped at scale {before:g}. To see why, pass "
                f"state=jmp_scale.StaticLossScale({before!r})."
            )
            return OverflowReport(True, scale, remedy=remedy)
    return OverflowReport(True, scale)


def explain_overflow(
    fun: Callable[..., PyTree],
    *args: PyTree,
    state: PyTree = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
) -> OverflowReport:
    """Finds the operation that first makes a loss or its gradient NaN or infinite, and a remedy.

    It runs both passes one operation at a time, so it is far slower than a training step. Call it
    outside `jax.jit`. Non-finite values that never reach the result, such as a `-inf` mask, are not
    blamed.

    Args:
      fun: The loss function as the step calls it, with its `autocast` or casts.
      *args: The arguments that failed. NNX modules among them are not changed.
      state: A loss scale, or an optimizer state with one inside. Give the state from before the
        failed step, since a skip lowers the scale. None means a scale of 1. An `nnx.Optimizer` also
        says which variables are trained.
      argnums: Which arguments are differentiated. An `nnx.DiffState` picks a module's variables.
      has_aux: Whether `fun` returns `(loss, aux)`.

    Returns:
      An `OverflowReport`. Printing it shows the line, the operation's inputs and the remedy.

    Examples:
      The input of this layer is beyond 65504, the largest float16.

      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> def loss(w, x):
      ...     with jax.named_scope("head"):
      ...         return jnp.mean(x @ w)
      >>> w, x = jnp.ones((16, 16)), jnp.full((16, 16), 1e5)
      >>> report = jms.explain_overflow(jms.autocast(loss, "mixed_float16"), w, x)
      >>> report.scope, report.phase, report.cause
      ('head', 'forward', 'precision')
      >>> "overrides={'head': 'float32'}" in report.remedy
      True
    """
    program = trace_loss(fun, args, argnums, has_aux, state)
    scale = 1.0 if state is None else float(np.ravel(current_scale(state))[0])
    inputs = program.tagged_inputs(list(map(blame_argument, program.inputs, program.names)))
    tracker = Tracker()
    loss, *grads = Interpreter(tracker).run(
        program.value_and_grad, [Tagged(jnp.float32(scale)), *inputs]
    )
    is_loss_bad = bool(bad_values(loss.value))
    failed = [loss] if is_loss_bad else [x for x in grads if bad_values(x.value)]
    if not failed:
        return _norm_overflow(program, grads, scale) or _all_clear(state, scale)
    blame = tracker.merge([x.tag for x in failed]) or Blame(FAULT, 0, None, result="a constant")
    is_forward = is_loss_bad or blame.argument is not None or _is_forward(blame, program, inputs)
    phase, where = "forward" if is_forward else "backward", blame.where or Location()
    plain = trace_without_autocast(program, fun, args, has_aux)
    verdict = _verdict(program, plain, blame, phase, scale)
    note = "" if is_loss_bad else _note_on_masks(program, grads, state)
    return OverflowReport(
        finite=False,
        loss_scale=scale,
        location=where.line,
        scope=_module(program, where),
        phase=phase,
        operation=_operation(where),
        iterations=where.iterations,
        inputs=blame.inputs,
        result=blame.result,
        cause=verdict.cause,
        remedy=note + verdict.remedy,
        depth=where.depth,
        matmuls=verdict.matmuls,
    )


def _is_forward(blame: Blame, program: TracedLoss, inputs: list[Tagged]) -> bool:
    """Whether the blamed operation also fails when only the loss is computed.

    JAX computes residuals along with the forward pass, so its place in the program does not tell.
    """
    tracker = Tracker()
    Interpreter(tracker).run(program.forward, inputs)
    return _origin_key(blame) in map(_origin_key, tracker.origins)


def _module(program: TracedLoss, where: Location) -> str:
    """The scope, or in a scan over layers that opens none, the path of the nearest weights."""
    if not where.depth:
        return where.scope
    # The cast of an operand reads no weight, but has the traceback of a matmul that does.
    origin = where.eqn.source_info.traceback
    named = (m.pattern for m in matmuls_of(program) if m.site.eqn.source_info.traceback is origin)
    return next(named, "") or where.module or where.stack


def _operation(where: Location) -> str | None:
    if not where.eqns:
        return None
    eqn = where.eqn
    if eqn.primitive is matmul_p:
        spec = eqn.params["spec"]
        name = spec.product.name if spec.product.name in NAMED else spec.quantizer(0).element
        return f"matmul on {name} operands"
    is_cast = eqn.primitive.name == "convert_element_type"
    return f"cast to {eqn.params['new_dtype']}" if is_cast else eqn.primitive.name
