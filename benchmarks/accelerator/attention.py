"""Each way to compute attention, checked against float32 and timed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scale as jms
from benchmarks.accelerator.checks import ERROR_LIMITS, MIB, ROUNDS, distance, verdict
from benchmarks.compiled import BY_HAND
from benchmarks.harness import interleave, show, spread


def attention_cases(length):
    """Each has the shapes of its queries and of its keys, and JAX's options for it."""
    full, causal = (2, length, 8, 64), {"is_causal": True}
    yield "causal", full, full, causal
    yield "no mask, cross", full, (2, length // 2, 8, 64), {}
    wide, shared = (2, length, 8, 128), (2, length, 2, 128)
    yield "grouped, window", wide, shared, causal | {"local_window_size": (length // 4, 0)}
    # cuDNN by hand refuses these, or gives zeros for a row with no keys.
    rng, odd = np.random.default_rng(0), (2, length // 4 + 1, 8, 72)
    yield "odd, an empty row", odd, odd, {"key_value_seq_lengths": np.array([9, 0], np.int32)}
    yield "odd, a mask", odd, odd, causal | {"mask": rng.random((2, 1, odd[1], odd[1])) < 0.5}
    yield "odd, a bias", odd, odd, {"bias": rng.standard_normal((8, odd[1], odd[1]), np.float32)}


def attention_forms(options, has_cudnn):
    attend = lambda *args, **more: jax.nn.dot_product_attention(*args, **options, **more)
    cast = lambda fun: lambda *args: fun(*optax.tree.cast(args, jnp.bfloat16)).astype(jnp.float32)
    forms = {BY_HAND: cast(attend)}
    for fuse in ("portable", "auto"):
        forms[f"fuse={fuse}"] = jms.autocast(attend, "mixed_bfloat16", fuse=fuse)
    if has_cudnn:
        asked = functools.partial(attend, implementation="cudnn")
        forms["cuDNN by hand"] = cast(asked)
        forms["cuDNN in a float32 model"] = jms.autocast(asked, "mixed_bfloat16")
    return attend, forms


def attention(cases):
    """Checks and times each form of attention, with its gradients."""
    has_cudnn, rng = jax.default_backend() == "gpu", np.random.default_rng(0)

    def both_passes(fun, cotangent, *args):
        result, pull_back = jax.vjp(fun, *args)
        return result, *pull_back(cotangent)

    for case, queries, keys, options in cases:
        shapes = queries, queries, keys, keys
        args = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
        exact, forms = attention_forms(options, has_cudnn and queries[1] % 2 == 0)
        jitted = lambda fun: jax.jit(functools.partial(both_passes, fun))
        with jax.default_matmul_precision("highest"):
            expected = jitted(exact)(*args)
        executables = {name: jitted(fun).lower(*args).compile() for name, fun in forms.items()}
        run = lambda executable, args=args: jax.block_until_ready(executable(*args))
        times = interleave({n: functools.partial(run, e) for n, e in executables.items()}, ROUNDS)
        errors = {
            name: np.max(list(map(distance, run(executable), expected)))
            for name, executable in executables.items()
        }
        rows = []
        for name, executable in executables.items():
            said = verdict(errors[name], ERROR_LIMITS["bfloat16"] * errors[BY_HAND])
            if said != "ok":
                yield f"attention ({case}) with {name} is off by {errors[name]:.3g}"
            should_call = has_cudnn and name not in (BY_HAND, "fuse=portable")
            if should_call and "__cudnn$fmha" not in executable.as_text():
                yield f"attention ({case}) with {name} does not call cuDNN"
            speed = 1000 * float(np.median(times[name])), spread(times[name] / times[BY_HAND])
            held = executable.memory_analysis().temp_size_in_bytes / MIB
            rows.append((name, *speed, held, f"{errors[name]:.3%}", said))
        header = ("", "ms", "over by hand (quartiles)", "temporary MiB", "worst error", "")
        show(f"Attention, {case}, {queries[1]} tokens: both passes (run)", header, rows)
