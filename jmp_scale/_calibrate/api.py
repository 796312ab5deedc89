"""`calibrate`."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence

from jmp_scale._autocast.report import make_plan
from jmp_scale._calibrate.measure import HOPELESS, Squares, measure
from jmp_scale._calibrate.probe import Probe
from jmp_scale._calibrate.progress import Stages, stages_shown
from jmp_scale._calibrate.report import Calibration, Contribution
from jmp_scale._calibrate.search import Search
from jmp_scale._calibrate.subject import Subject, subject_of
from jmp_scale._calibrate.units import POLICY, Mix, Slot, Unit, overrides_for, units_of
from jmp_scale._common.trees import PyTree
from jmp_scale._diagnose.trained import Argnums
from jmp_scale._precision.policy import Policy, as_policy, format_of
from jmp_scale._precision.recipes import PASSES

_AIM = 0.9  # The part of the tolerance that a mix may use. The rest is left for other batches.
_ATTEMPTS = 3  # Each compiles the mix that it found. After them comes the widest.
# The work to spend on measuring, in FLOPs. Rounding an input's element costs about _ROUNDING.
_WORK, _ROUNDING = 1e12, 500
_LEAST_RUNS, _MOST_RUNS = 12, 2000


def calibrate(
    fun: Callable[..., PyTree],
    *args: PyTree,
    policy: Policy | str,
    tolerance: float = 0.05,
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
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not is_number or not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a positive share, such as 0.05, got {tolerance!r}.")
    subject = subject_of(fun, args, as_policy(policy), argnums, has_aux)
    with stages_shown(progress) as stages:
        report = _calibrated(subject, float(tolerance), stages)
    if not report.met:
        warnings.warn(report.verdict(), stacklevel=2)
    return report


def _probed(subject: Subject, units: Sequence[Unit]) -> tuple[Subject, Probe]:
    try:
        return subject, Probe(subject, units)
    except (NotImplementedError, ValueError):
        # JAX has no reverse derivative for a while loop or a callback. Any other fault recurs.
        return subject.by_output(), Probe(subject.by_output(), units)


def _calibrated(subject: Subject, tolerance: float, stages: Stages) -> Calibration:
    stages.start("Compiling, and running in float32")
    units = units_of(subject)
    subject, probe = _probed(subject, units)
    policy_error = probe.error(dict.fromkeys(probe.slots, POLICY))
    work = sum(units[slot.unit].flops for slot in probe.slots)
    work += _ROUNDING * sum(x.size for x in subject.program.inputs)
    runs = int(min(max(_WORK / (work + 1), _LEAST_RUNS), _MOST_RUNS))
    squares = measure(probe, units, runs, stages)
    search = Search(units, squares, lambda mix: stages.step(probe.error(mix)))

    def verified(mix: Mix) -> float:
        stages.start("Verifying the mix under autocast")
        return probe.distance(subject.run(overrides_for(units, mix, subject.has_gradient)))

    # `unseen` is the square of what the probe misses, such as the rounding of a bfloat16 model.
    mix, error, unseen = None, math.inf, 0.0
    for attempt in range(_ATTEMPTS + 1):
        room = (_AIM ** max(attempt, 1) * tolerance) ** 2 - unseen
        if attempt == 0 and policy_error <= tolerance:
            found = search.narrowest
        elif attempt == _ATTEMPTS or room <= 0:
            found = search.widest
        else:
            stages.start("Searching for the cheapest mix", search.runs(runs // 6))
            found = search.cheapest(math.sqrt(room), runs // 6)
        if found != mix:
            mix, error = found, verified(found)
            if error <= tolerance:
                break
            unseen = max(unseen, error**2 - probe.error(mix) ** 2)
    assert mix is not None
    overrides = overrides_for(units, mix, subject.has_gradient)
    shares = make_plan(subject.plan(subject.settings(overrides))).shares
    return Calibration(
        error=error,
        share=shares.get(format_of(subject.policy), 0.0),
        overrides=overrides,
        shares=shares,
        policy_error=policy_error if overrides else error,
        tolerance=tolerance,
        judged_by="gradient" if subject.has_gradient else "output",
        policy=subject.policy,
        contributions=tuple(_row(units[slot.unit], slot, squares, mix) for slot in probe.slots),
    )


def _row(unit: Unit, slot: Slot, squares: Squares, mix: Mix) -> Contribution:
    square = squares[slot, POLICY]
    return Contribution(
        pattern=unit.pattern,
        module=unit.module,
        line=unit.line,
        pass_name=PASSES[slot.step],
        flops=unit.flops,
        error=math.sqrt(square) if square < math.sqrt(HOPELESS) else math.inf,
        format=unit.format(slot.step, mix[slot]),
    )
