"""Running the equations of a jaxpr again, on other values or in another arrangement."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Value, Var, consts_of, opened


@contextlib.contextmanager
def as_if(eqn: Eqn) -> Iterator[None]:
    """Gives the operations inside the source line, scopes and settings that `eqn` had."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    traceback = eqn.source_info.traceback
    try:
        with source_info_util.user_context(traceback, name_stack=names), eqn.ctx.manager:
            yield
    except FloatingPointError as error:
        # `jax_debug_nans` raised it. The user's function has returned, so its frames are put back.
        if traceback is None or hasattr(error, "__notes__"):
            raise
        located = FloatingPointError(*error.args)
        located.add_note(f"It was computed at {source_info_util.summarize(eqn.source_info)}.")
        raise located.with_traceback(traceback.as_python_traceback()) from None


def under(names: Any) -> contextlib.AbstractContextManager[None]:
    """Puts a part of an equation's name stack around the operations inside."""
    return source_info_util.set_name_stack(source_info_util.current_name_stack() + names)


def bind(eqn: Eqn, args: Sequence[Value], **changes: object) -> list[Value]:
    """Applies an equation's primitive to `args`, with some parameters changed."""
    primitive, params = eqn.primitive, {**eqn.params, **changes}
    # Under `jax_remat3` a checkpoint's policy cannot see our matmul, so the classic primitive is
    # used. Its policies know only the classic form of `checkpoint_name`.
    if walk.kind(eqn) == p.REMAT and changes:
        primitive, params = core.primitives.remat_p, {**walk.params(eqn), **changes}
    elif walk.kind(eqn) == p.CHECKPOINT_NAME:
        primitive, params = core.primitives.name_p, {**walk.params(eqn)}
    out = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(out) if primitive.multiple_results else [out]


class Env(dict[Var, Value]):
    """The values of a jaxpr's variables."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, args: Sequence[Value]) -> "Env":
        inner = opened(jaxpr)
        return cls(zip([*inner.constvars, *inner.invars], [*consts_of(jaxpr), *args], strict=True))

    def read(self, atoms: Iterable[Atom]) -> list[Value]:
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def write(self, variables: Sequence[Var], values: Sequence[Value]) -> None:
        self.update(zip(variables, values, strict=True))

    def run(
        self, eqns: Iterable[Eqn], apply: Callable[[Eqn, list[Value]], list[Value]] = bind
    ) -> None:
        for eqn in eqns:
            with as_if(eqn):
                self.write(eqn.outvars, apply(eqn, self.read(eqn.invars)))


def scan_like(eqn: Eqn, body: Callable[..., Sequence[Value]], args: Sequence[Value]) -> list[Value]:
    """Runs `body` in place of the one in a scan. Each operand and result may be a pytree."""
    fixed, carried, sliced = ([args[i] for i in part] for part in walk.scan_inputs(eqn))

    def trip(carry: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        results = list(body(*fixed, *carry, *xs))
        return results[: len(carry)], results[len(carry) :]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacks = jax.lax.scan(trip, carried, sliced, **options)
    return [*carry, *stacks]


def while_like(
    eqn: Eqn, test: Callable[..., Value], body: Callable[..., Value], args: Sequence[Value]
) -> list[Value]:
    """Runs a while loop with another condition and body, which each return a list."""
    middle, end = eqn.params["cond_nconsts"], len(args) - len(eqn.outvars)
    return jax.lax.while_loop(
        lambda carry: test(*args[:middle], *carry)[0],
        lambda carry: body(*args[middle:end], *carry),
        list(args[end:]),
    )


def shard_map_like(
    eqn: Eqn, body: Callable[..., Sequence[Value]], args: Sequence[Value]
) -> list[Value]:
    """Runs `body` in place of the one in a `shard_map` equation."""
    mapped = jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=eqn.params["mesh"],
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    return list(mapped(*args))


def checkpointed(
    fun: Callable[..., Sequence[Value]], args: Sequence[Value], waits: bool
) -> list[Value]:
    """Calls `fun` so that the backward pass recomputes all of it, after the cotangents if `waits`.

    This is `jax.checkpoint`, which under `jax_remat3` cannot be called in a derivative rule.
    """
    closed = jax.make_jaxpr(fun)(*args)
    inner = opened(closed)
    jaxpr = inner.replace(constvars=[], invars=[*inner.constvars, *inner.invars])
    return core.primitives.remat_p.bind(
        *closed.consts, *args, jaxpr=jaxpr, prevent_cse=waits, differentiated=False, policy=None
    )
