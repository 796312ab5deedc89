"""Giving NNX modules the named scopes that linen's have."""

import contextlib
import contextvars
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax

from jmp_scale._common import nnx

# The scope of each module by its id, and the ids of the code objects of their `__call__`s.
_names: contextvars.ContextVar[dict[int, str]] = contextvars.ContextVar("module names")
_codes: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("module calls")


def _code_of_call(node: object) -> types.CodeType | None:
    call = type(node).__call__
    return getattr(call if inspect.isfunction(call) else inspect.unwrap(call), "__code__", None)


def _first_argument(frame: types.FrameType) -> object:
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals[code.co_varnames[0]]
    is_variadic = code.co_flags & inspect.CO_VARARGS  # A decorator's wrapper takes `*args`.
    rest = frame.f_locals[code.co_varnames[code.co_kwonlyargcount]] if is_variadic else ()
    return next(iter(rest), None)


@contextlib.contextmanager
def _watching_calls() -> Iterator[None]:
    """Opens a scope for the length of each call of a named module.

    NNX has no hook for this, and Python looks `__call__` up on the class, which is the user's.
    This thread's profile function sees the calls without changing anything.
    """
    names, codes = _names.get(), _codes.get()
    running: list[tuple[types.FrameType, int, contextlib.ExitStack]] = []

    def watch(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and id(frame.f_code) in codes:
            node = id(_first_argument(frame))
            if names.get(node) and not (running and running[-1][1] == node):  # Not `super()`.
                running.append((frame, node, contextlib.ExitStack()))
                running[-1][2].enter_context(jax.named_scope(names[node]))
        elif event == "return" and running and running[-1][0] is frame:
            running.pop()[2].close()

    previous: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        # Before Python 3.12 cProfile uses this hook, and only it can put itself back.
        getattr(previous, "enable", lambda: sys.setprofile(previous))()


@contextlib.contextmanager
def module_scopes(copies: tuple[object, ...], wanted: bool) -> Iterator[None]:
    """Makes each submodule of `copies` open a scope named for its attribute when it is called.

    It does nothing unless scopes are `wanted` here or by an enclosing trace.
    """
    found = nnx.loaded().iter_graph(copies) if copies and (wanted or _names.get({})) else ()
    called = {path: node for path, node in found if nnx.is_node(node) and callable(node)}
    names = {}
    for path, node in called.items():
        start = next((n for n in range(len(path) - 1, 1, -1) if path[:n] in called), 1)
        names[id(node)] = "/".join(map(str, path[start:]))
    codes = frozenset(id(_code_of_call(node)) for node in called.values())
    names_token = _names.set({**_names.get({}), **names})
    codes_token = _codes.set(codes | _codes.get(codes))
    try:
        with _watching_calls() if called else contextlib.nullcontext():
            yield
    finally:
        _names.reset(names_token)
        _codes.reset(codes_token)
