"""Measuring a user's own loss under each policy."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._autocast.api import autocast, without_autocast
from jmp_scale._autocast.frozen import stage_any
from jmp_scale._common.report import Report, byte_size, table
from jmp_scale._common.trees import PyTree
from jmp_scale._diagnose.gradients import CompiledGradient, Loss, residual_bytes, value_and_grad
from jmp_scale._diagnose.program import loss_only
from jmp_scale._diagnose.reference import TOLERANCE, Reference
from jmp_scale._diagnose.trained import Argnums
from jmp_scale._jaxpr.walk import all_eqns
from jmp_scale._kernels.primitive import fused_p
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._precision.policy import Policy, as_policy, format_of
from jmp_scale._targets.api import estimate
from jmp_scale._targets.compilers import offline
from jmp_scale._targets.report import Estimate, milliseconds

_WORTHWHILE = 0.95  # A ratio to float32 that is more than timing noise.
_SHORTEST = 0.002  # Seconds. A shorter step mostly measures the dispatch.


@dataclasses.dataclass(frozen=True)
class PolicyProfile:
    """The cost and the error of a loss and its gradient under one policy.

    Attributes:
      policy: The policy's name.
      loss_scale: The loss scale that was used, which is 1 unless the policy needs one. It is NaN if
        only shapes were given.
      step_seconds: The median time of the loss and its gradient. For a target it is the roofline
        time of `estimate`, and is infinite if the compiler refused the program.
      compile_seconds: The time taken to trace and compile it.
      saved_bytes: The bytes that JAX keeps for the backward pass.
      xla_temporary_bytes: The temporary memory that XLA plans, or None if it does not say.
      gradient_error: The gradient's error, relative to a run with all operations in float32. The
        float32 row is the function as written, so on an accelerator it shows the error of TF32 or
        of the TPU's default precision. It is NaN if only shapes were given.
      estimate: For a target, the whole report of `estimate`. Otherwise None.
    """

    policy: str
    loss_scale: float
    step_seconds: float
    compile_seconds: float
    saved_bytes: int
    xla_temporary_bytes: int | None
    gradient_error: float
    estimate: Estimate | None = None


@dataclasses.dataclass(frozen=True)
class Profile(Report):
    """What `profile` returns. Printing it shows a table and the recommendation.

    Attributes:
      device: The kind of device that the costs are for.
      policies: A `PolicyProfile` for each policy, with float32 first.
      recommended: The name of the policy to use.
      reason: Why that one was chosen.
    """

    device: str
    policies: tuple[PolicyProfile, ...]
    recommended: str
    reason: str

    def __str__(self) -> str:
        figures = self._estimated() if self.policies[0].estimate else self._timed()
        return f"{figures}\nOn {self.device}, use {self.recommended}: {self.reason}."

    def _timed(self) -> str:
        rows = [
            (
                *(p.policy, f"{p.loss_scale:g}", f"{1000 * p.step_seconds:.3g} ms"),
                *(f"{p.compile_seconds:.2f} s", byte_size(p.saved_bytes)),
                None if p.xla_temporary_bytes is None else byte_size(p.xla_temporary_bytes),
                _error(p),
            )
            for p in self.policies
        ]
        header = ("policy", "scale", "step", "compile", "saved", "XLA temporary", "gradient error")
        return table(header, rows)

    def _estimated(self) -> str:
        size = lambda count: None if count is None else byte_size(count)
        rows = [
            (
                *(p.policy, milliseconds(e.seconds), size(e.peak_bytes), "yes" if e.fits else "NO"),
                *(size(e.temporary_bytes), size(e.bytes_moved), len(e.widened), _error(p)),
            )
            for p in self.policies
            if (e := p.estimate)
        ]
        costs = ("roofline", "peak", "fits", "temporary", "moved", "widened")
        text = table(("policy", *costs, "gradient error"), rows)
        text += f"\nThe costs are for {self.device}: compiled, not run."
        if _was_run(self.policies[0]):
            text += " The errors were run on this machine."
        return text


def _was_run(row: PolicyProfile) -> bool:
    return not math.isnan(row.loss_scale)


def _error(row: PolicyProfile) -> str | None:
    if not _was_run(row):
        return None
    return f"{row.gradient_error:.2%}" if math.isfinite(row.gradient_error) else "not finite"


def _recommend(rows: Sequence[PolicyProfile], tolerance: float) -> tuple[str, str]:
    full, *others = rows
    if not others:
        return full.policy, "no other policy changes a matmul"
    accurate = [row for row in others if row.gradient_error <= tolerance]
    if not accurate:
        return full.policy, f"no other policy's gradient is within {tolerance:.0%} of it"
    if full.step_seconds < _SHORTEST:
        return full.policy, "the step is too short to time; try a batch of the real size"
    fastest = min(accurate, key=lambda row: row.step_seconds)
    if fastest.step_seconds < _WORTHWHILE * full.step_seconds:
        speed = full.step_seconds / fastest.step_seconds
        return fastest.policy, f"it is the fastest accurate one, at {speed:.2f}x float32's speed"
    reason = "no accurate policy is clearly faster"
    smallest = min(accurate, key=lambda row: row.xla_temporary_bytes or 0)
    if (smallest.xla_temporary_bytes or math.inf) < _WORTHWHILE * (full.xla_temporary_bytes or 0):
        reason += f", though {smallest.policy} needs less memory"
    return full.policy, reason


def _recommend_for_target(rows: Sequence[PolicyProfile], tolerance: float) -> tuple[str, str]:
    full = rows[0]
    kind = "accurate policy" if _was_run(full) else "policy"
    accurate = [
        row for row in rows if row is full or not _was_run(row) or row.gradient_error <= tolerance
    ]
    fitting = [row for row in accurate if row.estimate and row.estimate.fits]
    if not fitting:
        return full.policy, f"no {kind} fits; shrink the batch, or shard the arguments"
    fastest = min(fitting, key=lambda row: row.step_seconds)
    if fitting[0] is not full:
        reason = f"float32 does not fit, and this is the fastest {kind} that does"
    elif fastest.step_seconds < _WORTHWHILE * full.step_seconds:
        share = fastest.step_seconds / full.step_seconds
        reason = f"it is the fastest {kind}, at {share:.2f} of float32's roofline time"
    else:
        return full.policy, f"no other {kind} that fits is clearly faster"
    if not _was_run(full):
        reason += "; pass real arrays to check its error"
    return fastest.policy, reason


@dataclasses.dataclass(frozen=True)
class _Candidates:
    """One loss under each of several policies. Both mappings are by the policy's name."""

    policies: Mapping[str, Policy]
    losses: Mapping[str, Loss]
    args: Sequence[PyTree]
    argnums: Argnums

    def _compile(self) -> tuple[dict[str, CompiledGradient], dict[str, float]]:
        """Compiles each policy's gradient for this machine, and measures its error."""
        runs = {
            name: CompiledGradient(
                self.losses[name], self.args, self.argnums, needs_scale=_needs_loss_scale(policy)
            )
            for name, policy in self.policies.items()
        }
        full = self.losses["float32"]
        _, *grads = CompiledGradient(full, self.args, self.argnums, highest_precision=True)()
        reference = Reference(grads)
        if not math.isfinite(reference.norm):
            raise ValueError("The float32 gradient is not finite. explain_overflow can say why.")
        return runs, {name: reference.error(run()[1:], run.scale) for name, run in runs.items()}

    def timed(self, repeats: int) -> tuple[PolicyProfile, ...]:
        runs, errors = self._compile()
        times: dict[str, list[float]] = {name: [] for name in runs}
        for name in list(runs) * repeats:
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
        return tuple(
            PolicyProfile(
                policy=name,
                loss_scale=run.scale,
                step_seconds=statistics.median(times[name]),
                compile_seconds=run.compile_seconds,
                saved_bytes=residual_bytes(self.losses[name], self.args, self.argnums),
                xla_temporary_bytes=getattr(
                    run.executable.memory_analysis(), "temp_size_in_bytes", None
                ),
                gradient_error=errors[name],
            )
            for name, run in runs.items()
        )

    def estimated(self, target: str) -> tuple[PolicyProfile, ...]:
        reports, seconds = {}, {}
        for name, loss in self.losses.items():
            start = time.perf_counter()
            reports[name] = estimate(value_and_grad(loss, self.argnums), *self.args, target=target)
            seconds[name] = time.perf_counter() - start
        runs, errors = ({}, {}) if _has_shapes(self.args) else self._compile()
        return tuple(
            PolicyProfile(
                policy=name,
                loss_scale=runs[name].scale if runs else math.nan,
                step_seconds=math.inf if report.seconds is None else report.seconds,
                compile_seconds=seconds[name],
                saved_bytes=residual_bytes(self.losses[name], self.args, self.argnums),
                xla_temporary_bytes=report.temporary_bytes,
                gradient_error=errors.get(name, math.nan),
                estimate=report,
            )
            for name, report in reports.items()
        )


def _needs_loss_scale(policy: Policy) -> bool:
    return policy.compute_dtype == jnp.float16 and not policy.per_matmul_scale


def _has_shapes(args: Sequence[PyTree]) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args))


def _by_name(policies: Sequence[Policy | str], target: str | None) -> dict[str, Policy]:
    """The policies to compare, after float32, by the name of their row."""
    policies = [policies] if isinstance(policies, str | Policy) else policies
    found = {}
    for given in ("float32", *policies):
        # Every target has bfloat16, even if the attached device does not.
        policy = as_policy("mixed_bfloat16" if target and given == "mixed" else given)
        is_scaled = isinstance(given, Policy) and given.per_matmul_scale
        found[f"{given} with per_matmul_scale" if is_scaled else str(given)] = policy
    return found


def profile(
    fun: Callable[..., PyTree],
    *args: PyTree,
    policies: Sequence[Policy | str] = ("mixed_bfloat16", "mixed_float16", "mixed_float8"),
    argnums: Argnums = 0,
    has_aux: bool = False,
    repeats: int = 10,
    tolerance: float = TOLERANCE,
    target: str | None = None,
) -> Profile:
    """Compares the time, memory and error of a loss's gradient under several policies.

    It recommends the fastest policy whose gradient is within `tolerance` of float32's, or float32
    if none is clearly faster. Give it a batch of the real size, because a step of under 2 ms is too
    short to time. The optimizer's update is not included.

    Args:
      fun: The float32 loss function. It must not call `autocast` inside.
      *args: Its arguments, with real weights and a real batch. With a `target`,
        `jax.ShapeDtypeStruct`s will do. Nothing is then run, and no error is measured.
      policies: The policies, or their names, to compare with float32.
      argnums: Which arguments are differentiated. An `nnx.DiffState` picks a module's variables.
      has_aux: Whether `fun` returns `(loss, aux)`.
      repeats: How many times each policy is timed. The policies take turns, and the median counts.
      tolerance: The largest relative error of the gradient that the recommendation accepts.
      target: An accelerator, as for `estimate`. Time and memory then come from its compiler and
        are not measured. The errors still come from a run on this machine.

    Returns:
      A `Profile`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import numpy as np
      >>> import jmp_scale as jms
      >>> w, x = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("float32")
      >>> loss = lambda w, x: jnp.mean((x @ w) ** 2)
      >>> report = jms.profile(loss, w, x, policies=["mixed_bfloat16"])
      >>> full, mixed = report.policies
      >>> mixed.saved_bytes < full.saved_bytes, mixed.gradient_error < 0.01
      (True, True)
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}.")
    if target is None and _has_shapes(args):
        raise TypeError("args must be real arrays to be timed. With shapes, name a target.")
    # Tracing may start JAX's backends, and libtpu with them.
    with contextlib.nullcontext() if target is None else offline():
        loss = loss_only(without_autocast(fun), has_aux)
        eqns = all_eqns(stage_any(loss, args, {}).jaxpr)
        if any(eqn.primitive in (matmul_p, fused_p) for eqn in eqns):
            raise ValueError(
                "fun calls autocast, which would overrule each policy. Pass it without."
            )
        named = _by_name(policies, target)
        losses = {name: autocast(loss, policy) for name, policy in named.items()}
        candidates = _Candidates(named, losses, args, argnums)
        rows = candidates.timed(repeats) if target is None else candidates.estimated(target)
    # A policy whose format no matmul takes runs as some other policy, so it is not recommended.
    full, *others = rows
    distinct = [
        x for x in others if format_of(named[x.policy]) in losses[x.policy].plan(*args).shares
    ]
    if full.estimate:
        choice = _recommend_for_target([full, *distinct], tolerance)
        return Profile(full.estimate.target, rows, *choice)
    return Profile(jax.devices()[0].device_kind, rows, *_recommend([full, *distinct], tolerance))
