"""A user's loss as a jaxpr, with its inputs, their names and its gradient."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._autocast.api import autocast, without_autocast
from jmp_scale._autocast.frozen import stage_any
from jmp_scale._autocast.origins import Leaf, Place
from jmp_scale._autocast.plan import Body, plan_body
from jmp_scale._autocast.settings import Settings
from jmp_scale._common.trees import PyTree, is_floating, widen
from jmp_scale._diagnose.interpreter import Interpreter, Tagged
from jmp_scale._diagnose.rewrite import with_lines_in_rules, with_self_quantizing_matmuls
from jmp_scale._diagnose.trained import Argnums, weights_of
from jmp_scale._fusion.choose import as_written
from jmp_scale._jaxpr.replay import as_if
from jmp_scale._jaxpr.staging import Staged
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Value
from jmp_scale._precision.frozen import quantized_paths
from jmp_scale._precision.policy import Policy


@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """A traced call of a loss.

    Attributes:
      forward: Takes the inputs, and gives the loss followed by any changes to NNX objects.
      inputs: The arrays in the arguments.
      names: The name of each, such as `args[0]/head/kernel`.
      weights: The positions of the inputs that are weights, and whether each is trained.
      quantized: The paths of the weights that are stored as integers.
    """

    forward: Jaxpr
    inputs: list[Value]
    names: list[str]
    weights: dict[int, bool]
    quantized: frozenset[str] = frozenset()

    @classmethod
    def of(cls, staged: Staged, weights: dict[int, bool]) -> "TracedLoss":
        located = zip(staged.positions(), staged.names(), strict=True)
        names = [f"args[{i}]/{name}".rstrip("/") for i, name in located]
        return cls(staged.jaxpr, jax.device_put(staged.inputs), names, weights)

    @property
    def paths(self) -> list[str]:
        """The names without their argument's position, as `overrides` sees them."""
        return [name.partition("/")[2] for name in self.names]

    @property
    def trained(self) -> list[int]:
        """The positions of the inputs that are differentiated."""
        return [i for i, is_trained in self.weights.items() if is_trained]

    def is_weight(self, position: int) -> bool:
        return position in self.weights or self.names[position].partition("/")[2] in self.quantized

    def plan(self, settings: Settings) -> Body:
        """What `autocast` would do to the program."""
        root = Place((), tuple(Leaf(*pair) for pair in enumerate(self.paths)))
        return plan_body(self.forward, root, settings)

    def _loss(self, values: Sequence[Value]) -> jax.Array:
        return jax.core.eval_jaxpr(self.forward.jaxpr, self.forward.consts, *values)[0]

    @functools.cached_property
    def value_and_grad(self) -> Jaxpr:
        """Takes a loss scale and the inputs, and gives the loss and then the scaled gradients."""
        last = producer(self.forward, self.forward.jaxpr.outvars[0])

        def value_and_grad(scale: jax.Array, *values: Value) -> list[jax.Array]:
            def loss(trained: dict[int, Value]) -> jax.Array:
                result = self._loss([trained.get(i, x) for i, x in enumerate(values)])
                if last is None:
                    return widen(result)
                with as_if(last):  # A scale too large for a float16 loss is blamed on its line.
                    return widen(result)

            value, pull_back = jax.vjp(loss, {i: values[i] for i in self.trained})
            (grads,) = pull_back(scale.astype(value.dtype))
            return [value, *grads.values()]

        return jax.make_jaxpr(value_and_grad)(jnp.float32(1), *self.inputs)

    def tagged_inputs(self, tags: Sequence[object] | None = None) -> list[Tagged]:
        """The inputs as an interpreter takes them, with an observer's tag for each."""
        paths = [path if self.is_weight(i) else None for i, path in enumerate(self.paths)]
        return list(map(Tagged, self.inputs, tags or [None] * len(paths), paths))

    def interpret(self, interpreter: Interpreter, scale: float = 1.0) -> list[Value]:
        """Runs `value_and_grad` one operation at a time."""
        inputs = [Tagged(jnp.float32(scale)), *self.tagged_inputs()]
        return [x.value for x in interpreter.run(self.value_and_grad, inputs)]

    def autocast(self, policy: Policy, overrides: Mapping[str, str] | None = None) -> "TracedLoss":
        """The program that `autocast` makes of this one."""
        loss = lambda *named: self._loss(jax.tree.leaves(named))
        named = [{path: x} for path, x in zip(self.paths, self.inputs, strict=True)]
        # The user did not make this call, so its warnings would only confuse.
        with warnings.catch_warnings(action="ignore"), as_written(True):
            forward = jax.make_jaxpr(autocast(loss, policy, overrides=overrides))(*named)
        return dataclasses.replace(self, forward=with_self_quantizing_matmuls(forward))


def producer(jaxpr: Jaxpr, var: Atom) -> Eqn | None:
    """The equation that computes `var`, unless it is an input or a literal."""
    return next((eqn for eqn in reversed(jaxpr.eqns) if any(v is var for v in eqn.outvars)), None)


def check_concrete(tree: PyTree, argument: str) -> None:
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree)):
        raise TypeError(
            f"{argument} must hold real values, not tracers or shapes. Pass arrays, and make this "
            "call outside jit."
        )


def loss_only(fun: Callable[..., PyTree], has_aux: bool) -> Callable[..., jax.Array]:
    """`fun` without its auxiliary result. It raises if what is left is not a scalar."""

    def loss(*args: PyTree) -> jax.Array:
        value = fun(*args)
        value = value[0] if has_aux and isinstance(value, tuple | list) else value
        if not is_floating(value) or value.shape:
            raise TypeError(
                "fun must return a floating-point scalar, or (loss, aux) with has_aux=True; got "
                f"{jax.tree.map(jnp.shape, value)}."
            )
        return value

    return loss


def trace_loss(
    fun: Callable[..., PyTree],
    args: Sequence[PyTree],
    argnums: Argnums,
    has_aux: bool,
    state: PyTree = None,
    fused: bool = False,
) -> TracedLoss:
    """Traces a call. Unless `fused`, each matmul of an `autocast` stays an equation of its own."""
    check_concrete(args, "args")
    args = [jnp.asarray(arg) if isinstance(arg, float) else arg for arg in args]
    with as_written(not fused):
        staged = stage_any(loss_only(fun, has_aux), args, {}, scoped=True)
    program = TracedLoss.of(staged, weights_of(staged, args, argnums, state))
    forward = staged.jaxpr if fused else with_self_quantizing_matmuls(staged.jaxpr)
    quantized = frozenset(path for arg in args for path in quantized_paths(arg))
    return dataclasses.replace(program, forward=with_lines_in_rules(forward), quantized=quantized)


def trace_without_autocast(
    given: TracedLoss, fun: Callable[..., PyTree], args: Sequence[PyTree], has_aux: bool
) -> TracedLoss:
    """The program of `fun` without the `autocast` around it. If there is none, `given` itself."""
    inner = without_autocast(fun)
    if inner is fun:
        return given
    return dataclasses.replace(given, forward=trace_loss(inner, args, (), has_aux).forward)
