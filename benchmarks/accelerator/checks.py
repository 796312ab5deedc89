"""How far a result may be off."""

import optax

ROUNDS, MIB = 7, 2**20
# The most that a gradient's error may be, over that of the model cast to bfloat16 by hand. float16
# has three more bits than bfloat16, and float8's gradients have five fewer.
ERROR_LIMITS = {"bfloat16": 1.5, "float16": 1.0, "float16 per matmul": 1.0, "float8": 32.0}


def distance(actual, expected):
    return float(optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected))


def verdict(error, limit):
    return "ok" if error <= limit else "FAILED"  # NaN fails.
