"""`autocast` and `full_precision`."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ParamSpec, Protocol, TypeVar, cast

import jax
from jax.extend import source_info_util

from jmp_scale._autocast import opaque
from jmp_scale._autocast.apply import apply
from jmp_scale._autocast.checks import check_exempt, check_plan
from jmp_scale._autocast.fitting import Costs, Planner, requested
from jmp_scale._autocast.frozen import stage_frozen
from jmp_scale._autocast.origins import Place
from jmp_scale._autocast.plan import Body, plan_body
from jmp_scale._autocast.report import Plan, make_plan
from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._autocast.settings import Fuse, Overrides, Recompute, make_settings
from jmp_scale._common import nnx
from jmp_scale._common.trees import PyTree, is_narrow, path_name, widen
from jmp_scale._fusion.choose import as_written
from jmp_scale._jaxpr.assumptions import check_jax
from jmp_scale._jaxpr.staging import Staged
from jmp_scale._jaxpr.walk import opened
from jmp_scale._memory.sizes import Size
from jmp_scale._precision.formats import warn_if_emulated
from jmp_scale._precision.frozen import expanding, quantized_paths
from jmp_scale._precision.policy import Policy, as_policy
from jmp_scale._scaling.rules import has_nonlinear_rule, shielded

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# JAX then credits operations to the user's lines and not to ours.
for _package in ("_autocast", "_fusion", "_jaxpr", "_kernels", "_matmul", "_memory", "_precision"):
    source_info_util.register_exclusion(
        os.path.join(os.path.dirname(os.path.dirname(__file__)), _package)
    )

# JAX's default matmul precision outside `full_precision`. An `autocast` inside it traces with that
# default again, because the innermost of the two decides.
_outer_precision: contextvars.ContextVar[str | None] = contextvars.ContextVar("outer precision")


class Autocast(Protocol[P, T_co]):
    """The function that `autocast` returns. It takes the same arguments as the original."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co:
        """Runs the function in mixed precision."""

    def plan(self, *args: PyTree, **kwargs: PyTree) -> Plan:
        """Reports the format that each matmul gets for these arguments, and why.

        It traces the function and computes nothing, so an array may be a `jax.ShapeDtypeStruct`.
        """


def autocast(
    fun: Callable[P, T],
    policy: Policy | str,
    *,
    per_matmul_scale: bool = False,
    margin: int = 0,
    overrides: Overrides | None = None,
    recompute: Recompute = "elementwise",
    keep: str | Sequence[str] = (),
    fuse: Fuse = "auto",
    cast_outputs: bool = True,
    memory: Size | None = None,
) -> Autocast[P, T]:
    """Runs the matmuls and convolutions of a float32 function in reduced precision.

    Start with `autocast(loss_fn, "mixed")`. In both the forward and the backward pass, each matmul
    then takes 16-bit operands and accumulates in float32. Everything else, such as a softmax or a
    norm, runs as written, and float32 parameters get float32 gradients.

    Wrap the function before you differentiate it. `fun` is traced as under `jax.jit`, so it cannot
    branch in Python on an array's value, but arguments that are not arrays stay Python values.

    Args:
      fun: The function, written for float32. If it changes an NNX object among its arguments, such
        as a BatchNorm's statistics, the change is kept.
      policy: A `Policy` or its name. `"mixed"` is bfloat16, or float16 with `per_matmul_scale` on
        a GPU that has no bfloat16, and needs no loss scale. `get_policy` lists the other names. A
        float32 policy changes nothing.
      per_matmul_scale: Whether to multiply each operand and cotangent by a power of two, chosen
        from its largest value, before it is rounded. Float16 then needs no loss scale. The 8-bit
        and 4-bit formats are always scaled.
      margin: How many bits to leave free above the largest value of a scaled operand.
      overrides: Other formats for some matmuls, as in `{"Dense_2": "float32"}`. A key is a glob
        pattern for a module's path, a `jax.named_scope` or a weight's path, or else a matmul's
        number in the plan, such as `"#3"`. The last match wins, and a key that matches nothing is
        an error. A value is a dtype, a format's name such as `"int8"`, or a dict with a format for
        some of the passes `"forward"`, `"input_grad"` and `"weight_grad"`.
      recompute: What the backward pass computes again, so that it need not be kept in memory.
        `"elementwise"` recomputes the cheap work between matmuls, `"matmuls"` also recomputes the
        matmuls whose results are larger than their inputs, and `"off"` recomputes nothing.
      keep: The names of values that are never recomputed. Name a value with
        `jax.ad_checkpoint.checkpoint_name`.
      fuse: How attention and large losses avoid holding their whole matrix of scores. `"auto"`
        uses cuDNN's attention on an NVIDIA GPU and splash attention on a TPU where it can, and
        otherwise blocks of rows. `"cudnn"` is the same. `"portable"` always uses the blocks, and
        `"off"` holds the whole matrix.
      cast_outputs: Whether floating-point results are cast to the policy's output dtype. Pass
        False to keep the dtypes that `fun` gave them, as for a bfloat16 cache in a decoding loop.
      memory: The most temporary memory that the function's gradient may take on one device, in
        bytes or as a text such as `"12 GiB"`. The quickest plan within it is chosen, by a model of
        the GPU's compiler. `fit` does the same for a whole step, and checks it with the compiler.

    Returns:
      A function that takes the same arguments as `fun`. Its method `plan(*args, **kwargs)` returns
      a `Plan`, which gives the format of each matmul and the reason for it.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> def loss_fn(params, x):
      ...     hidden = jax.nn.relu(x @ params["hidden"])
      ...     return jnp.mean(hidden @ params["head"])
      >>> params = {"hidden": jnp.full((16, 32), 0.125), "head": jnp.full((32, 8), 0.25)}
      >>> x = jnp.ones((4, 16))
      >>> loss, grads = jax.jit(jax.value_and_grad(jms.autocast(loss_fn, "mixed")))(params, x)
      >>> print(loss, grads["head"].dtype)
      16.0 float32

      An override keeps one layer in float32, and the plan shows the result:

      >>> mixed = jms.autocast(loss_fn, "mixed", overrides={"head": "float32"})
      >>> [(matmul.weight, matmul.dtype) for matmul in mixed.plan(params, x).matmuls]
      [('hidden', 'bfloat16'), ('head', 'float32')]
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function, got {fun!r}. Call autocast(fun, policy).")
    policy = as_policy(policy)
    settings = make_settings(
        policy, per_matmul_scale, margin, overrides, recompute, keep, fuse, memory
    )
    is_off = settings.recipe is None and not settings.overrides

    costs: Costs = {}

    def has_budget() -> bool:
        is_asked = memory is not None or (requested.value is not None and recompute != "off")
        return is_asked and not as_written.value

    def planned(
        args: Sequence[PyTree], kwargs: Mapping[str, PyTree], scoped: bool
    ) -> tuple[Staged, Body, Planner | None]:
        check_jax()
        outer = _outer_precision.get(jax.config.jax_default_matmul_precision)
        with jax.default_matmul_precision(outer):
            staged = opaque.traced(lambda: stage_frozen(fun, args, kwargs, scoped), settings.recipe)
        planner = Planner(staged, settings, costs) if has_budget() else None
        at = Place.of_arguments(staged.names())
        body = planner.default if planner else plan_body(staged.jaxpr, at, settings)
        check_plan(body, settings)
        return staged, body, planner

    @functools.wraps(fun, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_off and not has_budget() and not quantized_paths((fun, args, kwargs)):
            with jax.named_scope(FULL_PRECISION), opaque.kernels_in(None), expanding():
                result = fun(*args, **kwargs)
            is_identity = policy.output_dtype == policy.compute_dtype or not cast_outputs
            return result if is_identity else policy.cast_to_output(result)
        staged, body, planner = planned(args, kwargs, settings.uses_paths)
        recipes = filter(None, (site.recipe for site in body.sites()))
        for name in {product.name for recipe in recipes for product in recipe.products}:
            warn_if_emulated(name)
        run = planner.run if planner else functools.partial(apply, body, settings=settings)
        has_rule = has_nonlinear_rule(opened(staged.jaxpr))
        result = staged.finish(shielded(run, staged.inputs) if has_rule else run(staged.inputs))
        if settings.exempt:
            results = (path_name(path) for path, _ in jax.tree.leaves_with_path(result))
            check_exempt(settings.exempt, [*staged.names(), *results])
        return policy.cast_to_output(result) if cast_outputs else result

    def plan(*args: PyTree, **kwargs: PyTree) -> Plan:
        _, body, planner = planned(args, kwargs, scoped=True)
        return make_plan(body, planner.fit(planner.assumed) if planner else None)

    vars(wrapped).update(plan=plan, _autocast=wrapped)
    return cast(Autocast[P, T], wrapped)


def without_autocast(fun: Callable[P, T]) -> Callable[P, T]:
    """Undoes `autocast`, even under a `jax.jit`. Any other function is returned as it is."""
    inner = getattr(fun, "__wrapped__", fun) if isinstance(fun, jax.stages.Wrapped) else fun
    # A user's own decorator copies the attribute, and must not be taken off.
    is_ours = getattr(inner, "_autocast", None) is inner
    return vars(inner)["__wrapped__"] if is_ours else fun


@contextlib.contextmanager
def _true_float32() -> Iterator[None]:
    token = _outer_precision.set(_outer_precision.get(jax.config.jax_default_matmul_precision))
    try:
        with (
            jax.named_scope(FULL_PRECISION),
            jax.default_matmul_precision("highest"),
            opaque.kernels_in(None),
        ):
            yield
    finally:
        _outer_precision.reset(token)


def _widened(tree: PyTree) -> PyTree:
    # Rebuilding an argument needlessly would hide changes that the function makes to it.
    if not any(map(is_narrow, jax.tree.leaves(tree, is_leaf=nnx.is_node))):
        return tree
    return jax.tree.map(widen, tree, is_leaf=nnx.is_node)


def full_precision(fun: Callable[P, T]) -> Callable[P, T]:
    """Keeps the matmuls of a function in true float32, in the forward and the backward pass.

    It works with or without an `autocast` around it. By default, GPUs and TPUs round the operands
    of a float32 matmul. This asks for `precision="highest"`, which is several times slower there,
    so use it for small, sensitive parts of a model.

    Args:
      fun: The function.

    Returns:
      A function like `fun` that first casts any narrower floating-point arguments to float32.

    Examples:
      In bfloat16, 257 rounds to 256:

      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> def model(x, w):
      ...     return x @ w, jms.full_precision(jnp.matmul)(x, w)
      >>> rounded, exact = jms.autocast(model, "mixed")(jnp.full((8, 8), 257.0), jnp.eye(8))
      >>> print(rounded[0, 0], exact[0, 0])
      256.0 257.0
    """

    @functools.wraps(fun, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with _true_float32():
            return fun(*map(_widened, args), **{k: _widened(v) for k, v in kwargs.items()})

    return wrapped
