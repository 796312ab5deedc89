"""`calibrate`: measuring each matmul's error, searching for a mix, and verifying it."""

import math
import warnings
from collections.abc import Callable, Sequence

from jmp_scale._autocast.report import make_plan
from jmp_scale._calibrate.call import CalibratedCall, trace_call
from jmp_scale._calibrate.matmuls import POLICY, Gemm, Mix, Tunable, changed_matmuls, overrides_for
from jmp_scale._calibrate.measure import HUGE, SquaredErrors, measure
from jmp_scale._calibrate.probe import Probe
from jmp_scale._calibrate.report import Calibration, Contribution
from jmp_scale._calibrate.search import MixSearch
from jmp_scale._common.progress import Stages, stages_shown
from jmp_scale._common.trees import PyTree
from jmp_scale._diagnose.reference import TOLERANCE, check_tolerance
from jmp_scale._diagnose.trained import Argnums
from jmp_scale._precision.policy import Policy, as_policy, format_of
from jmp_scale._precision.recipes import PASSES

_AIM = 0.9  # The part of the tolerance that a mix may use. The rest is left for other batches.
_ATTEMPTS = 3  # How many mixes are verified before the widest is taken. Each is compiled.
# The work to spend on measuring, in FLOPs. Rounding an input's element costs about _ROUNDING.
_WORK, _ROUNDING = 1e12, 500
_MIN_RUNS, _MAX_RUNS = 12, 2000


def calibrate(
    fun: Callable[..., PyTree],
    *args: PyTree,
    policy: Policy | str,
    tolerance: float = TOLERANCE,
    argnums: Argnums | None = 0,
    has_aux: bool = False,
    progress: bool = True,
) -> Calibration:
    """Finds the cheapest mix of formats that keeps a gradient within `tolerance` of float32's.

    Training multiplies three times for each matmul: in the forward pass, for the input's gradient
    and for the weight's gradient. `calibrate` measures the error that each of these passes adds. A
    pass keeps the policy's format where it can, and otherwise gets 16 bits, or float32 where those
    are too few. The mix is then verified by running it under `autocast`. If no mix is within the
    tolerance, `calibrate` warns and returns the widest.

    The result holds for these weights and for batches like this one, so calibrate again as the
    model trains. No loss scale is applied: for `"mixed_float16"`, multiply the loss by the scale
    that you train with.

    Args:
      fun: The loss function. If it returns anything but one scalar, or JAX cannot differentiate it
        in reverse, the error of its output is measured in place of its gradient's. If it is an NNX
        module or a method of one, that module counts as argument 0.
      *args: Its arguments, with real weights and a typical batch. They are not changed.
      policy: A `Policy` or its name, such as `"mixed_float8_rowwise"`.
      tolerance: The largest relative error to allow. The error is the norm of the difference from
        the float32 gradient, divided by the norm of that gradient, over all leaves together.
      argnums: The arguments that are differentiated, or None to measure the output's error. An
        `nnx.DiffState` picks a module's variables.
      has_aux: Whether `fun` returns `(loss, aux)`.
      progress: Whether to show progress on the standard error stream.

    Returns:
      A `Calibration`. Its `autocast(fun)` returns the function to train with.

    Raises:
      ValueError: If the float32 gradient or output is zero or not finite.

    Examples:
      The first layer adds and then removes a large offset, for which bfloat16 has too few digits.

      >>> import jax.numpy as jnp
      >>> import numpy as np
      >>> import jmp_scale as jms
      >>> def loss(params, x):
      ...     h = (x + 1000) @ params["first"] - 1000 * params["first"].sum(0)
      ...     return jnp.mean((h @ params["second"]) ** 2)
      >>> x, first, second = np.random.default_rng(0).normal(size=(3, 16, 16)).astype("float32")
      >>> params = {"first": first, "second": second}
      >>> report = jms.calibrate(loss, params, x, policy="mixed_bfloat16", progress=False)
      >>> report.overrides
      {'first': {'forward': 'float32', 'weight_grad': 'float32'}}
      >>> report.policy_error > 1, report.error < 0.01
      (True, True)
      >>> mixed_loss = report.autocast(loss)
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function, got {fun!r}. Call calibrate(loss, *args, ...).")
    check_tolerance(tolerance)
    call = trace_call(fun, args, as_policy(policy), argnums, has_aux)
    with stages_shown("calibrate", progress) as stages:
        report = _calibrated(call, float(tolerance), stages)
    if not report.met:
        warnings.warn(report.verdict(), stacklevel=2)
    return report


def _make_probe(call: CalibratedCall, matmuls: Sequence[Tunable]) -> tuple[CalibratedCall, Probe]:
    """Probes the gradient, or the output if JAX cannot differentiate the call."""
    try:
        return call, Probe(call, matmuls)
    except (NotImplementedError, ValueError):
        # A while loop or a callback has no reverse derivative. Any other error is raised again.
        call = call.by_output()
        return call, Probe(call, matmuls)


def _run_budget(call: CalibratedCall, matmuls: Sequence[Tunable], probe: Probe) -> int:
    """How many runs of the probe to spend on measuring."""
    work = sum(matmuls[gemm.matmul].flops for gemm in probe.gemms)
    work += _ROUNDING * sum(x.size for x in call.program.inputs)
    return int(min(max(_WORK / (work + 1), _MIN_RUNS), _MAX_RUNS))


def _calibrated(call: CalibratedCall, tolerance: float, stages: Stages) -> Calibration:
    stages.start("Compiling, and running in float32")
    matmuls = changed_matmuls(call)
    call, probe = _make_probe(call, matmuls)
    policy_error = probe.error(dict.fromkeys(probe.gemms, POLICY))
    runs = _run_budget(call, matmuls, probe)
    squares = measure(probe, matmuls, runs, stages)
    search = MixSearch(matmuls, squares, lambda mix: stages.advance(probe.error(mix)))

    def real_error(mix: Mix) -> float:
        stages.start("Verifying the mix under autocast")
        return probe.reference.error(call.run(overrides_for(matmuls, mix, call.has_gradient)))

    mix, error = None, math.inf
    missed = 0.0  # The squared error that the probe does not see, such as a model's own rounding.
    for attempt in range(_ATTEMPTS + 1):
        allowed = (_AIM ** max(attempt, 1) * tolerance) ** 2 - missed
        if attempt == 0 and policy_error <= tolerance:
            found = search.narrowest
        elif attempt == _ATTEMPTS or allowed <= 0:
            found = search.widest
        else:
            stages.start("Searching for the cheapest mix", search.max_runs(runs // 6))
            found = search.cheapest(math.sqrt(allowed), runs // 6)
        if found != mix:
            mix, error = found, real_error(found)
            if error <= tolerance:
                break
            missed = max(missed, error**2 - probe.error(mix) ** 2)
    assert mix is not None
    overrides = overrides_for(matmuls, mix, call.has_gradient)
    shares = make_plan(call.program.plan(call.settings(overrides))).shares
    return Calibration(
        error=error,
        share=shares.get(format_of(call.policy), 0.0),
        overrides=overrides,
        shares=shares,
        policy_error=policy_error if overrides else error,
        tolerance=tolerance,
        judged_by="gradient" if call.has_gradient else "output",
        policy=call.policy,
        contributions=tuple(
            _contribution(matmuls[gemm.matmul], gemm, squares, mix) for gemm in probe.gemms
        ),
    )


def _contribution(matmul: Tunable, gemm: Gemm, squares: SquaredErrors, mix: Mix) -> Contribution:
    square = squares[gemm, POLICY]
    return Contribution(
        pattern=matmul.pattern,
        module=matmul.module,
        line=matmul.line,
        pass_name=PASSES[gemm.pass_index],
        flops=matmul.flops,
        error=math.sqrt(square) if square < math.sqrt(HUGE) else math.inf,
        format=matmul.format(gemm.pass_index, mix[gemm]),
    )
