"""Runs the program that an NVIDIA GPU gets, with plain arithmetic in place of cuDNN's attention.

The arithmetic refuses what cuDNN refuses, and gives NaN wherever cuDNN promises nothing.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp

from jmp_scale._fusion import kernels
from jmp_scale._kernels import cudnn, stand_in

einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


def _for_each_head(x, q):
    return jnp.repeat(x.astype(jnp.float32), q.shape[2] // x.shape[2], 2)


def _logits(settings, q, k, bias, mask, lengths):
    scale, is_causal, window = settings
    logits = scale * einsum("btnh,bsnh->bnts", q.astype(jnp.float32), _for_each_head(k, q))
    queries, keys = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    if bias is not None:
        logits += bias
    if mask is not None:  # JAX adds a mask to the scores.
        logits += jnp.where(mask, 0, -(2.0**41) if q.dtype == jnp.bfloat16 else -(2.0**15))
    if is_causal:
        logits = jnp.where(keys <= queries, logits, -jnp.inf)
    if window:
        logits = jnp.where(keys >= queries - window[0], logits, -jnp.inf)
    if lengths is not None:
        logits = jnp.where(keys < lengths[:, None, None, None], logits, -jnp.inf)
    return logits


def _kernel(settings):
    def forward(q, k, v, *masking):
        logits = _logits(settings, q, k, *masking)
        sums = jax.nn.logsumexp(logits, -1)
        weights = jnp.exp(logits - sums[..., None]).astype(q.dtype)
        result = einsum("bnts,bsnh->btnh", weights, _for_each_head(v, q)).astype(q.dtype)
        result, sums = jax.lax.optimization_barrier((result, sums))  # One call gives both.
        return result, (q, k, v, *masking, sums, result)

    def backward(saved, cotangent):
        q, k, v, bias, mask, lengths, sums, result = saved
        of = lambda q, k, bias: _logits(settings, q, k, bias, mask, lengths)
        logits, to_scores = jax.vjp(of, q, k, bias)
        weights = jnp.exp(logits - sums[..., None])
        mix = lambda weights, v: einsum("bnts,bsnh->btnh", weights, _for_each_head(v, q))
        moved, dv = jax.vjp(mix, weights, v)[1](cotangent.astype(jnp.float32))
        mean = einsum("btnh,btnh->bnt", cotangent, result)[..., None]
        dq, dk, dbias = to_scores(weights * (moved - mean))
        if lengths is not None:
            is_written = (jnp.arange(k.shape[1]) < lengths[:, None])[..., None, None]
            dk, dv = (jnp.where(is_written, x, jnp.nan) for x in (dk, dv))
        return dq, dk, dv, dbias, None, None

    kernel = jax.custom_vjp(lambda *args: forward(*args)[0])
    kernel.defvjp(forward, backward)
    return kernel


def _attention(
    calls, q, k, v, bias=None, *, mask=None, scale, is_causal, local_window_size, **rest
):
    lengths = rest.get("key_value_seq_lengths")
    dense = [x for x in (bias, mask) if x is not None]
    assert q.dtype == k.dtype == v.dtype and q.dtype in (jnp.bfloat16, jnp.float16)
    assert k.shape == v.shape and q.shape[3] == k.shape[3] and q.shape[3] % 8 == 0
    assert q.shape[1] % 2 == k.shape[1] % 2 == 0
    assert all(x.shape[2:] == (q.shape[1], k.shape[1]) for x in dense)
    assert not is_causal or q.shape[1] == k.shape[1]
    assert not local_window_size or (is_causal and not dense and lengths is None)
    given = {"causal": is_causal or None, "window": local_window_size, "lengths": lengths}
    calls.append(
        {name for name, x in {**given, "bias": bias, "mask": mask}.items() if x is not None}
    )
    return _kernel((scale, is_causal, local_window_size))(q, k, v, bias, mask, lengths)


@contextlib.contextmanager
def emulated_gpu():
    """Gives a list that gets, for each trace of the kernel, the names of what masks its keys."""
    calls = []
    attention = lambda: functools.partial(_attention, calls)
    with (
        mock.patch.object(stand_in, "cudnn_attention", attention),
        mock.patch.object(kernels.CudnnKernel, "platform", None),
        mock.patch.object(cudnn, "REFUSALS", ()),  # Or the blocks would hide a fault.
    ):
        jax.clear_caches()
        try:
            yield calls
        finally:
            jax.clear_caches()
