"""A loss's gradient in the forms that `profile` needs: compiled to run, or only traced."""

import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._autocast.frozen import stage_any
from jmp_scale._autocast.memory import saved_bytes
from jmp_scale._common.trees import PyTree
from jmp_scale._diagnose.program import trace_loss
from jmp_scale._diagnose.rewrite import with_highest_precision
from jmp_scale._diagnose.trained import Argnums, weights_of
from jmp_scale._scaling.finite import all_finite

Loss = Callable[..., jax.Array]
_Arrays = dict[int, jax.Array]  # By their position among a program's inputs.


class CompiledGradient:
    """A loss and its gradient, compiled for this machine and bound to their arguments.

    Attributes:
      executable: What was compiled.
      compile_seconds: The time taken to trace and compile it.
      scale: The loss scale. With `needs_scale`, it is where a dynamic scale would settle.
    """

    def __init__(
        self,
        loss: Loss,
        args: Sequence[PyTree],
        argnums: Argnums,
        *,
        needs_scale: bool = False,
        highest_precision: bool = False,
    ) -> None:
        start = time.perf_counter()
        program = trace_loss(loss, args, argnums, has_aux=False, fused=True)
        jaxpr = program.value_and_grad
        jaxpr = with_highest_precision(jaxpr) if highest_precision else jaxpr
        self._consts, self._inputs = jaxpr.consts, program.inputs
        run = jax.jit(lambda consts, *values: jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *values))
        self.executable = run.lower(self._consts, jnp.float32(1), *self._inputs).compile()
        self.compile_seconds = time.perf_counter() - start
        self.scale = 2.0**16 if needs_scale else 1.0
        while self.scale > 1 and not all_finite(self()):
            self.scale /= 2

    def __call__(self) -> list[jax.Array]:
        """Returns the loss and then the scaled gradients, once they are ready."""
        outputs = self.executable(self._consts, jnp.float32(self.scale), *self._inputs)
        return jax.block_until_ready(outputs)


def _split(loss: Loss, args: Sequence[PyTree], argnums: Argnums) -> tuple[Loss, _Arrays, _Arrays]:
    """The loss as a function of its trained arrays and its other arrays, and those two."""
    staged = stage_any(loss, args, {}, scoped=True)
    weights, program = weights_of(staged, args, argnums), staged.jaxpr

    def flat(trained: _Arrays, others: _Arrays) -> jax.Array:
        values = jax.tree.leaves(trained | others)
        return jax.core.eval_jaxpr(program.jaxpr, program.consts, *values)[0]

    trained = {i: x for i, x in enumerate(staged.inputs) if weights.get(i)}
    return flat, trained, {i: x for i, x in enumerate(staged.inputs) if i not in trained}


def residual_bytes(loss: Loss, args: Sequence[PyTree], argnums: Argnums) -> int:
    """The total of `saved_bytes`, where `argnums` may also hold an `nnx.DiffState`."""
    return saved_bytes(*_split(loss, args, argnums)).total


def value_and_grad(loss: Loss, argnums: Argnums) -> Callable[..., tuple[jax.Array, _Arrays]]:
    """Like JAX's, for arguments that may also hold NNX objects, integers and static values."""

    def differentiated(*args: PyTree) -> tuple[jax.Array, _Arrays]:
        flat, trained, others = _split(loss, args, argnums)
        return jax.value_and_grad(flat)(trained, others)

    return differentiated
