"""Stepping in where a user's own code calls cuDNN's attention.

JAX checks the dtypes and asks for the library before it records anything, so there is no equation
to rewrite afterwards. Instead `jax.nn.dot_product_attention` is replaced while the code is traced.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import jax

from jmp_scale._common.trees import PyTree
from jmp_scale._jaxpr.walk import Value

Attention = Callable[..., PyTree]
Wrapper = Callable[[Attention], Attention]

# Outermost caller first. Unlike a context variable, it is part of `jax.jit`'s cache key.
_wrappers = jax.make_user_context(())
_lock = threading.Lock()
_replaced: list[Attention] = []  # One entry for each trace that is intercepting, in any thread.


def _intercepted(attention: Attention) -> Attention:
    @functools.wraps(attention)
    def patched(*args: Value, **kwargs: Value) -> PyTree:
        if kwargs.get("implementation") != "cudnn":
            return attention(*args, **kwargs)
        kernel: Attention = functools.partial(
            attention, implementation=kwargs.pop("implementation")
        )
        for wrap in _wrappers.value:
            kernel = wrap(kernel)
        return kernel(*args, **kwargs)

    return patched


@contextlib.contextmanager
def intercepting_cudnn(wrap: Wrapper) -> Iterator[None]:
    """Runs `wrap(kernel)` in place of each call to cuDNN's attention by its full name.

    The kernel takes no `implementation`. The patch is global, but other threads see no change.
    """
    with _lock:
        _replaced.append(jax.nn.dot_product_attention)
        if len(_replaced) == 1:
            jax.nn.dot_product_attention = _intercepted(_replaced[0])
    try:
        with _wrappers((*_wrappers.value, wrap)):
            yield
    finally:
        with _lock:
            jax.nn.dot_product_attention = _replaced.pop()
