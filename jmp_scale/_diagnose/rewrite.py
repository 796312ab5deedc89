"""Small rewrites of a jaxpr, which prepare it to be examined or to serve as a reference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import linear_util, source_info_util
from jax.extend.core import jaxpr_as_fun

from jmp_scale._common.frames import is_users
from jmp_scale._common.trees import is_narrow
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, all_eqns, aval_of, bodies, opened
from jmp_scale._matmul.primitive import matmul_p
from jmp_scale._memory import segments
from jmp_scale._precision.recipes import NAMED

HIGHEST = (lax.Precision.HIGHEST,) * 2


def is_narrow_dtype(value: object) -> bool:
    return isinstance(value, np.dtype) and is_narrow(np.zeros((), value))


def operand_dtypes(eqn: Eqn) -> list[np.dtype | None]:
    """The dtypes that an equation was traced with. An operand that is no array has None."""
    return [getattr(v.aval, "dtype", None) for v in eqn.invars]


def _map_equations(change: Callable[[Eqn], Eqn], jaxpr: Jaxpr) -> Jaxpr:
    inner = opened(jaxpr)
    new = inner.replace(eqns=list(map(change, inner.eqns)))
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def _map_params(change: Callable[[Any], Any], eqn: Eqn) -> Eqn:
    """Changes each parameter, or each item of one that is a tuple."""

    def changed(value: object) -> object:
        return tuple(map(changed, value)) if type(value) is tuple else change(value)

    return eqn.replace(params={key: changed(value) for key, value in eqn.params.items()})


def _map_bodies(change: Callable[[Jaxpr], Jaxpr], eqn: Eqn) -> Eqn:
    return _map_params(lambda x: change(x) if hasattr(x, "eqns") else x, eqn)


def with_highest_precision(jaxpr: Jaxpr) -> Jaxpr:
    """The same program with no TF32 or bfloat16 passes in its float32 matmuls."""
    return _map_equations(eqn_with_highest_precision, jaxpr)


def eqn_with_highest_precision(eqn: Eqn) -> Eqn:
    eqn = _map_bodies(with_highest_precision, eqn)
    if "precision" not in eqn.params or any(map(is_narrow_dtype, operand_dtypes(eqn))):
        return eqn
    return eqn.replace(params={**eqn.params, "precision": HIGHEST})


def with_self_quantizing_matmuls(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, in whose derivative each matmul of a recipe quantizes its own operands.

    To save narrow residuals, `autocast` quantizes an operand in an equation of its own. That is
    more than a cast, so `in_float32` could not undo it there.
    """
    return _map_equations(_eqn_with_self_quantizing_matmuls, jaxpr)


def _eqn_with_self_quantizing_matmuls(eqn: Eqn) -> Eqn:
    if _uses_recipe(eqn):
        spec = dataclasses.replace(eqn.params["spec"], saves_narrow=False)
        return eqn.replace(params={**eqn.params, "spec": spec})
    if not any(_uses_recipe(x) for body in bodies(eqn) for x in all_eqns(body)):
        return eqn
    eqn = _map_bodies(with_self_quantizing_matmuls, eqn)
    if not _is_segment(eqn):
        return eqn
    # Its derivative rule would trace the matmuls again as they were, so it becomes a plain call.
    body = jax.jit(jaxpr_as_fun(eqn.params["call_jaxpr"]))
    with eqn.ctx.manager, jax.disable_jit(False):
        (call,) = jax.make_jaxpr(body)(*map(aval_of, eqn.invars)).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _uses_recipe(eqn: Eqn) -> bool:
    products = eqn.params["spec"].recipe.products if eqn.primitive is matmul_p else ()
    return any(product.name in NAMED for product in products)


def _is_segment(eqn: Eqn) -> bool:
    """Whether this has the derivative rule by which `autocast` chooses its residuals."""
    rule = eqn.params.get("jvp_jaxpr_fun")
    return rule is not None and rule.debug_info.func_filename == segments.__file__


def with_lines_in_rules(jaxpr: Jaxpr) -> Jaxpr:
    """Makes the operations in users' custom derivative rules carry their own source lines.

    JAX otherwise credits them to the line that called the function.
    """
    return _map_equations(lambda eqn: _map_params(_param_with_lines, eqn), jaxpr)


def _param_with_lines(value: Any) -> Any:
    if hasattr(value, "eqns"):
        return with_lines_in_rules(value)
    if not isinstance(value, linear_util.WrappedFun):
        return value
    file = value.debug_info.func_filename
    if not file or not is_users(file):
        return value

    def rule(*args: object) -> object:
        empty: Any = ()  # None would keep the caller's traceback.
        with source_info_util.user_context(empty):
            return value.call_wrapped(*args)

    return linear_util.wrap_init(rule, debug_info=value.debug_info)
