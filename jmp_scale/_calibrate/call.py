"""The function that is calibrated, and which of its results are compared with float32's."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._autocast import opaque
from jmp_scale._autocast.api import autocast, without_autocast
from jmp_scale._autocast.apply import apply
from jmp_scale._autocast.frozen import stage_any
from jmp_scale._autocast.settings import Settings, make_settings
from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, is_inexact
from jmp_scale._diagnose.program import TracedLoss, check_concrete, loss_only
from jmp_scale._diagnose.trained import Argnums, weights_of
from jmp_scale._jaxpr.walk import Jaxpr, Value
from jmp_scale._precision.policy import Policy

Overrides = dict[str, str | dict[str, str]]
_Flat = Callable[[Sequence[Value]], list[Value]]


@dataclasses.dataclass(frozen=True)
class CalibratedCall:
    """A call, with the policy to try on it.

    Attributes:
      fun: Returns a list of floating-point arrays. If it has a gradient, that is just the loss.
      args: Its arguments.
      policy: The policy to calibrate.
      program: The call as it is written. It has no weights if it is judged by its output.
      result_count: How many of the program's results `fun` returned. The rest update NNX
        objects.
    """

    fun: Callable[..., list[Value]]
    args: Sequence[PyTree]
    policy: Policy
    program: TracedLoss
    result_count: int

    @property
    def has_gradient(self) -> bool:
        return bool(self.program.trained)

    def by_output(self) -> "CalibratedCall":
        """The same call, judged by its output and not by its gradient."""
        return dataclasses.replace(self, program=dataclasses.replace(self.program, weights={}))

    def settings(self, overrides: Overrides) -> Settings:
        return make_settings(self.policy, False, 0, overrides, "elementwise", ())

    def _compared(self, run: _Flat, inputs: Sequence[Value]) -> list[Value]:
        """The outputs, or else the gradients and then a flag that is NaN if the loss is bad."""
        if not self.has_gradient:
            return run(inputs)[: self.result_count]
        loss = lambda trained: run([trained.get(i, x) for i, x in enumerate(inputs)])[0]
        value, grads = jax.value_and_grad(loss)({i: inputs[i] for i in self.program.trained})
        # The loss may overflow where its gradient does not.
        return [*grads.values(), jnp.where(jnp.isfinite(value), jnp.float32(0), jnp.nan)]

    def traced(self, settings: Settings) -> Jaxpr:
        """The program from the inputs to what is compared, with its matmuls rewritten."""
        body = self.program.plan(settings)
        run = lambda inputs: apply(body, inputs, settings)
        return jax.make_jaxpr(lambda inputs: self._compared(run, inputs))(self.program.inputs)

    def run(self, overrides: Overrides) -> list[Value]:
        """Compiles and runs the real `autocast` with these overrides, as the user will."""
        mixed = autocast(self.fun, self.policy, overrides=overrides)
        with warnings.catch_warnings(action="ignore"):  # The user did not make this call.
            jaxpr = stage_any(mixed, self.args, {}).jaxpr
        run = lambda inputs: jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *inputs)
        return jax.jit(lambda inputs: self._compared(run, inputs))(self.program.inputs)


def trace_call(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    policy: Policy,
    argnums: Argnums | None,
    has_aux: bool,
) -> CalibratedCall:
    check_concrete(args, "args")
    fun = without_autocast(fun)
    if inspect.ismethod(fun) and nnx.is_node(owner := fun.__self__):
        fun, args = fun.__func__, (owner, *args)
    elif nnx.is_node(fun):
        fun, args = lambda module, *rest: module(*rest), (fun, *args)
    count, is_scalar = 0, False

    def results(*args: PyTree) -> list[Value]:
        nonlocal count, is_scalar
        value = (loss_only(fun, has_aux) if has_aux else fun)(*args)
        found = [jnp.asarray(x) for x in jax.tree.leaves(value) if is_inexact(x)]
        count, is_scalar = len(found), getattr(value, "shape", None) == ()
        return found

    recipe = make_settings(policy, False, 0, None, "off", ()).recipe
    staged = opaque.traced(lambda: stage_any(results, args, {}, scoped=True), recipe)
    if not count:
        raise TypeError(
            "fun returns no floating-point array, so it has no error to measure. Return the loss, "
            "or the scores before an argmax."
        )
    weights = {}
    if is_scalar and args and argnums is not None:
        weights = weights_of(staged, args, argnums)
    return CalibratedCall(results, args, policy, TracedLoss.of(staged, weights), count)
