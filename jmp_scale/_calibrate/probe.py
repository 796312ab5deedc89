"""The programs that measure errors. Each is compiled once, and serves every mix of formats."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._calibrate import emulation
from jmp_scale._calibrate.call import CalibratedCall
from jmp_scale._calibrate.matmuls import FULL, POLICY, Gemm, Mix, Tunable
from jmp_scale._calibrate.replay import evaluate
from jmp_scale._common.trees import widen
from jmp_scale._diagnose.reference import Reference, in_float32
from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.walk import Eqn, Value
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._matmul.spec import RESULT, Spec
from jmp_scale._precision.recipes import FLOAT32, Product, Recipe

# Replaces a GEMM. It takes its spec in each narrow format, its control value, and its operands.
_Emulate = Callable[[tuple[Spec, ...], jax.Array, list[Value]], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Marked(Product):
    """A float32 product that says which matmul it belongs to, to be found in the gradient."""

    matmul: int = 0


def _marker(matmul: int) -> Recipe:
    return FLOAT32.with_products(_Marked(**vars(x), matmul=matmul) for x in FLOAT32.products)


def _gemm(eqn: Eqn) -> Gemm | None:
    spec = eqn.params["spec"]
    if not isinstance(spec.product, _Marked):
        return None
    return Gemm(spec.product.matmul, (spec.roles[RESULT] + 1) % 3)


def _random_signs(seed: jax.Array, like: Sequence[Value]) -> list[jax.Array]:
    """A random sign for each element. One draw serves all, as each draw is slow to compile."""
    ends = np.cumsum([0, *(-(-x.size // 32) for x in like)]).tolist()
    words = jax.random.bits(jax.random.key(seed), (ends[-1], 1), jnp.uint32)
    found = []
    for x, (start, end) in zip(like, itertools.pairwise(ends), strict=True):
        bits = (words[start:end] >> np.arange(32, dtype=np.uint32)[None]) & 1
        found.append(jnp.where(bits.ravel()[: x.size].reshape(x.shape) > 0, 1, -1).astype(x.dtype))
    return found


class Probe:
    """A function's gradient or output, in which each GEMM's format is a run-time argument.

    Everything else runs in float32, whatever dtypes the function was written in.
    """

    def __init__(self, call: CalibratedCall, matmuls: Sequence[Tunable]) -> None:
        markers = tuple((matmul.pattern, _marker(i)) for i, matmul in enumerate(matmuls))
        settings = dataclasses.replace(
            call.settings({}), recipe=None, overrides=markers, recompute="off", fuse="off"
        )
        self._jaxpr, self._matmuls = call.traced(settings), matmuls
        self._inputs, self._call = call.program.inputs, call
        eqns = (eqn for eqn in walk.all_eqns(self._jaxpr) if eqn.primitive is matmul_p)
        self.gemms = sorted(set(filter(None, map(_gemm, eqns))))

        def selected(specs: tuple[Spec, ...], choice: jax.Array, args: list[Value]) -> jax.Array:
            return emulation.selected(specs, choice, *args)

        self._run_mix = jax.jit(functools.partial(self._run, selected))

    def _run(
        self, emulate: _Emulate, controls: Sequence[Value], inputs: list[Value]
    ) -> list[Value]:
        control_of = dict(zip(self.gemms, controls, strict=True))

        def multiply(eqn: Eqn, args: list[Value]) -> list[Value]:
            gemm = _gemm(eqn)
            if gemm is None:
                return in_float32(eqn, args)
            matmul, spec = self._matmuls[gemm.matmul], eqn.params["spec"]
            recipes = (matmul.recipes[level] for level in matmul.levels if level != FULL)
            specs = tuple(dataclasses.replace(spec, recipe=recipe) for recipe in recipes)
            return [emulate(specs, control_of[gemm], list(map(widen, args)))]

        return evaluate(self._jaxpr, multiply, *inputs)

    def _results(self, mix: Mix) -> list[Value]:
        def choice(gemm: Gemm) -> np.int32:
            levels, level = self._matmuls[gemm.matmul].levels, mix.get(gemm, FULL)
            return np.int32(FULL if level == FULL else levels.index(level))

        return self._run_mix(list(map(choice, self.gemms)), self._inputs)

    @functools.cached_property
    def reference(self) -> Reference:
        """The results with every GEMM in float32."""
        reference, has_gradient = Reference(self._results({})), self._call.has_gradient
        what = "gradient" if has_gradient else "output"
        if not math.isfinite(reference.norm):
            if has_gradient and all(map(math.isfinite, reference.norms[:-1])):
                what = "loss"  # Only the flag that follows the gradients is bad.
            raise ValueError(
                f"The float32 {what} is not finite, so no choice of formats can mend it. "
                "explain_overflow names the line where that starts."
            )
        if not reference.norm:
            raise ValueError(
                f"The float32 {what} is zero, so there is no relative error to measure. Give "
                "another batch or other weights"
                + (", or argnums=None to judge the output." if has_gradient else ".")
            )
        return reference

    def error(self, mix: Mix) -> float:
        """The relative error of a mix, in which a GEMM that is left out runs in float32."""
        return self.reference.error(self._results(mix))

    def estimator(self) -> Callable[[int], dict[Gemm, float]] | None:
        """A function from a seed to an estimate of each GEMM's squared error under the policy.

        This is Hutchinson's estimator: the results are projected on random signs, and one more
        backward pass tells how each rounding moves that projection. There is none if JAX cannot
        differentiate the program again.
        """

        def emulate(specs: tuple[Spec, ...], sink: jax.Array, args: list[Value]) -> jax.Array:
            return emulation.with_sensitivity(specs[POLICY], sink, *args)

        def variances(seed: jax.Array, inputs: list[Value], factor: jax.Array) -> jax.Array:
            sinks = [jnp.float32(0)] * len(self.gemms)
            results, pull_back = jax.vjp(lambda sinks: self._run(emulate, sinks, inputs), sinks)
            return jnp.stack(pull_back([x * factor for x in _random_signs(seed, results)])[0])

        args = self._inputs, np.float32(1 / self.reference.norm)
        try:
            lowered = jax.jit(variances).lower(np.uint32(0), *args)
        except (NotImplementedError, TypeError, ValueError):
            return None
        compiled = lowered.compile()

        def estimate(seed: int) -> dict[Gemm, float]:
            found = np.asarray(compiled(np.uint32(seed), *args)).tolist()
            return dict(zip(self.gemms, found, strict=True))

        return estimate
