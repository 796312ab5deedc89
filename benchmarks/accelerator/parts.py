"""Running each part in a process of its own, within a limit of time."""

import functools
import importlib.util
import multiprocessing
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import formats, llama, models
from benchmarks.accelerator import attention, numerics, workloads
from benchmarks.accelerator.checks import ROUNDS
from benchmarks.compiled import CORE, ROWS
from benchmarks.harness import hardware, interleave, on_accelerator
from jmp_scale._targets.compilers import offline

# An 8B's float32 weights and gradients do not fit one card, so it has a quarter of its layers.
BESIDE_EXPERT = {
    "Llama1B": (llama.Llama1B(), ["bfloat16"]),
    "Llama8B": (llama.Llama8B(layers=8), ["bfloat16", "float8"]),
    "VisionTransformer": (models.VisionTransformer(), ["bfloat16"]),
    "Encoder": (models.Encoder(), ["bfloat16"]),
}
PARTS = ("numerics", "attention", *BESIDE_EXPERT, "recipes", "torch", *CORE, "guard", "UNet")
SECONDS = 450


def build(name, small):
    cls = models.MODELS[name]
    if not small:
        return cls()
    # Smaller than `models.small`, which is sized to be compiled and not to be run on a CPU.
    if issubclass(cls, models.Unrolled):
        return models.small(cls, layers=2, width=128, vocabulary=512, context=64)
    return models.small(cls, batch_size=4)


def describe():
    print(hardware(), flush=True)
    yield on_accelerator()


def torch_times(names, small, on_gpu):
    """Yields `(model, contender, seconds)` for each model's twin in PyTorch."""
    jax.config.update("jax_platforms", "cpu")  # JAX only supplies the shapes.
    import torch

    from benchmarks.torch_peer import has_fast_kernels

    if on_gpu and not torch.cuda.is_available():
        print("\ntorch.amp is left out: this torch cannot use the GPU.", flush=True)
        return
    device = "cuda" if on_gpu else "cpu"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")  # As JAX has it.
    torch.backends.cudnn.benchmark = True

    def step(loss, leaves, dtype):
        with torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32"):
            value = loss()
        torch.autograd.grad(value, leaves)
        if on_gpu:
            torch.cuda.synchronize()

    def noise(like):
        if like.dtype == jnp.int32:
            return np.random.default_rng(0).integers(0, model.vocabulary, like.shape)
        return (0.02 * torch.randn(like.shape)).numpy()

    dtypes = {"torch float32": "float32"} | {f"torch.amp {d}": d for d in ("bfloat16", "float16")}
    for name in names:
        model = build(name, small)
        twin = models.in_torch(model, *jax.tree.map(noise, models.shapes_of(model)), device)
        steps = {
            contender: functools.partial(step, *twin, dtype)
            for contender, dtype in dtypes.items()
            if has_fast_kernels(dtype)
        }
        for contender, times in interleave(steps, ROUNDS, warm_up=2).items():
            yield name, contender, float(np.median(times))


def _serve(connection, job, args):
    with offline():
        for result in job(*args) or ():
            connection.send(result)


def isolated(seconds, job, *args):
    """Runs a job in a new process. Returns what it yielded, and why it ended early if it did."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    left = lambda: max(0, deadline - time.monotonic())
    receiver, sender = context.Pipe(duplex=False)
    process, results = context.Process(target=_serve, args=(sender, job, args)), []
    process.start()
    sender.close()
    try:
        while receiver.poll(left()):
            results.append(receiver.recv())
    except EOFError:
        process.join(left())
    finally:
        status = process.exitcode
        process.kill()
        process.join()
    if status is None:
        return results, f"was stopped after {seconds:.0f} s; raise --seconds"
    return results, f"ended with status {status}" if status else None


def contenders_for(name):
    """Those that the compiled benchmarks compare on this model."""
    rows = (row for group in ROWS.values() for row in group if row.model == name)
    return tuple(dict.fromkeys(row.ours for row in rows))


def job_for(part, small, torch_rows):
    """A function that yields the part's failures, and its arguments."""
    if part == "numerics":
        return (numerics.numerics,)
    if part == "recipes":
        sizes = ([128], 256) if small else ([1024, 4096], formats.TOKENS)
        return (
            numerics.recipes,
            list(numerics.RECIPE_LIMITS),
            [(256, 512, 384), (57, 41, 17)],
            *sizes,
        )
    if part == "attention":
        return attention.attention, list(attention.attention_cases(256 if small else 4096))
    if part == "guard":
        return workloads.guard, 128 if small else 2048
    if part in BESIDE_EXPERT:
        model, names = BESIDE_EXPERT[part]
        if small and isinstance(model, llama.Llama1B):
            model = model.clone(layers=2, width=256, key_heads=1, hidden=512, vocabulary=512)
            return workloads.beside_expert, model.clone(batch_size=2, context=64), names
        return workloads.beside_expert, build(part, small) if small else model, names
    peers = {contender: t for name, contender, t in torch_rows if name == part}
    return workloads.workload, build(part, small), contenders_for(part), peers


def main(parts=PARTS, small=False, seconds=SECONDS):
    """Runs the parts, and returns a line for each check that failed or did not finish."""
    found, trouble = isolated(seconds, describe)
    if trouble:
        return [f"Starting JAX {trouble}"]
    on_gpu, problems, torch_rows = found[0], [], []
    if not on_gpu:
        print("JAX finds no accelerator, so the models are small and the times say little.")
        small = True
    for part in (part for part in PARTS if part in parts):
        if part == "torch" and not importlib.util.find_spec("torch"):
            print("\ntorch.amp is left out: torch is not installed.", flush=True)
            continue
        if part == "torch":
            names, failures = [name for name in CORE if name in parts], []
            torch_rows, trouble = isolated(seconds, torch_times, names, small, on_gpu)
        else:
            failures, trouble = isolated(seconds, *job_for(part, small, torch_rows))
        problems += [*failures, *([f"{part} {trouble}"] if trouble else [])]
    return problems
