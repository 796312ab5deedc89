"""Greedy generation in mixed precision, with a key-value cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jmp_scale as jms

from .data import END
from .model import Cache, SmolLM2


def empty_cache(model: SmolLM2, length: int) -> Cache:
    """A cache for one sequence. Attention rounds keys and values to 16 bits, so it stores 16."""
    shape = model.size.layers, 1, length, model.size.kv_heads, model.size.head_width
    dtype = jms.get_policy("mixed").compute_dtype
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


@functools.partial(jax.jit, donate_argnames="cache")
def predict(model: SmolLM2, tokens: jax.Array, cache: Cache, start: int) -> tuple[jax.Array, Cache]:
    """Adds `tokens` to the cache from position `start` on, and returns the next token's logits."""
    # By default, autocast would return the cache in float32.
    logits, cache = jms.autocast(model, "mixed", cast_outputs=False)(tokens, cache, start)
    return logits[0, -1], cache


def generate(model: SmolLM2, prompt: list[int], limit: int) -> list[int]:
    """Returns the likeliest tokens after `prompt`, until the turn ends or there are `limit`."""
    cache = empty_cache(model, len(prompt) + limit)
    tokens, start = list(prompt), 0
    for _ in range(limit):
        logits, cache = predict(model, np.array([tokens[start:]], np.int32), cache, start)
        if (token := int(logits.argmax())) == END:
            break
        start = len(tokens)
        tokens.append(token)
    return tokens[len(prompt) :]
