"""Loading the GPU and TPU compilers with no device, and asking them for compile-only devices."""

import contextlib
import importlib
import importlib.util
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping

import jax
from jax.experimental import topologies

from jmp_scale._targets.devices import Gpu, Tpu

# Without these, libtpu asks a cloud's metadata host what machine it is on.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_CUDA_PLUGINS = ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")
_environment_lock = threading.RLock()

Options = dict[str, bool | int | str]


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _has_libtpu() -> bool:
    return _installed("libtpu") or "TPU_LIBRARY_PATH" in os.environ


def missing_compiler(target: Gpu | Tpu) -> str | None:
    """Says what to install, if anything, without loading it."""
    if _has_libtpu() if isinstance(target, Tpu) else any(map(_installed, _CUDA_PLUGINS)):
        return None
    extra = f"{target.platform}-compiler"
    return (
        f"Compiling for {target.name} needs the extra {extra!r}, which is for Linux. In a clone of "
        f'jmp_scale, run: pip install ".[{extra}]"'
    )


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ.get(name) for name in changes}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def _platforms() -> str | None:
    return jax.config.values["jax_platforms"]


def _uses_real_tpu() -> bool:
    # Importing JAX sets both of these when it finds TPU chips, so no backend need start.
    platforms = _platforms()
    return "tpu" in platforms if platforms else "TPU_ML_PLATFORM" in os.environ


def offline() -> contextlib.AbstractContextManager[None]:
    """Keeps libtpu off the network, and then puts the environment back.

    Any JAX call may be the one that loads libtpu, whatever the target. A real TPU's runtime must
    not see these made-up values.
    """
    if _has_libtpu() and not _uses_real_tpu():
        return _environment(_OFFLINE)
    return contextlib.nullcontext()  # Takes no lock, so that threads can compile side by side.


def compile_only_devices(target: Gpu | Tpu, count: int) -> list[jax.Device]:
    """Devices that can be compiled for but not run on. Call this under `offline`."""
    if isinstance(target, Tpu):
        return _tpu_devices(target, count)
    options = {"target_config": _gpu_config(target), "topology": f"1x1x{count}"}
    try:
        return topologies.get_topology_desc("", "cuda", **options).devices
    except NotImplementedError:
        _register_cuda_plugin()
        return topologies.get_topology_desc("", "cuda", **options).devices


def _tpu_devices(target: Tpu, count: int) -> list[jax.Device]:
    try:
        return topologies.get_topology_desc(tpu_slice(target, count), "tpu").devices[:count]
    except RuntimeError as error:
        if not re.search("lockfile|already in use", str(error)):
            raise
        # libtpu's own message advises deleting the lock, which its holder still relies on.
        raise RuntimeError(
            f"Cannot compile for target={target.name!r}: another process has loaded libtpu, which "
            "serves one process at a time and stays locked until that one exits. Wait for it, or "
            "make every TPU estimate in one process."
        ) from None


def compiler_options(target: Gpu | Tpu) -> Options:
    if isinstance(target, Tpu):
        return {}
    # Triton's tiles are chosen by timing them. With no card, cuBLAS is closer to a real run.
    options: Options = {"xla_gpu_enable_triton_gemm": False}
    # A call that only the driver could compile, such as attention's, keeps its buffers.
    options["xla_gpu_mock_custom_calls"] = True
    # The machine code is never run, so no time is spent on making it fast.
    options |= {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
    if target.capability >= 10:
        # Handing a block-scaled matmul to cuDNN needs the driver, so it is left as a bare call.
        options["xla_disable_hlo_passes"] = "block-scaling-rewriter"
    return options


def without_recomputing(options: Options) -> Options:
    """Keeps XLA from computing values again by itself when a program nears the device's size."""
    passes = [str(options.get("xla_disable_hlo_passes", "")), "rematerialization"]
    return options | {"xla_disable_hlo_passes": ",".join(filter(None, passes))}


def tpu_slice(target: Tpu, count: int) -> str:
    """Names the smallest slice with that many devices, from a host's four chips upwards."""
    sides = [2, 2, 1][: target.torus_axes]
    while math.prod(sides) * target.devices_per_chip < count:
        sides.sort()
        sides = sorted([2 * sides[0], *sides[1:]])
    return f"{target.name}:{'x'.join(map(str, sides))}"


def _register_cuda_plugin() -> None:
    """JAX drops the plugin when CUDA's runtime libraries are absent, but compiling needs none."""
    jax.devices()  # Settles the backends first, so that the plugin does not become one.
    plugin = importlib.import_module(next(filter(_installed, _CUDA_PLUGINS)))
    with _environment({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}):
        plugin.initialize()


def _gpu_config(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text. The limits are those of every recent CUDA device."""
    assert gpu.rates is not None
    major, minor = divmod(round(10 * gpu.capability), 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    threads = {(7, 5): 1024, (8, 9): 1536, (12, 0): 1536}.get((major, minor), 2048)
    device = {
        "cuda_compute_capability": f"{{major: {major} minor: {minor} {features}}}",
        "core_count": gpu.multiprocessors,
        "fpus_per_core": 128 if gpu.capability > 8 else 64,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": gpu.memory_bytes,
        "memory_bandwidth": int(gpu.rates.memory),
        "l2_cache_size": gpu.l2_mib << 20,
        "shared_memory_per_core": gpu.shared_kib << 10,
        "shared_memory_per_block_optin": (gpu.shared_kib - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
    }
    device |= {"threads_per_block_limit": 1024, "threads_per_core_limit": threads}
    device |= {f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")}
    for axis, blocks, most in (("x", 2**31 - 1, 1024), ("y", 65535, 1024), ("z", 65535, 64)):
        device |= {f"block_dim_limit_{axis}": blocks, f"thread_dim_limit_{axis}": most}
    device |= {f"{part}_version": '"13.0.0"' for part in ("driver", "runtime")}
    device |= {"compile_time_toolkit_version": '"13.0.0"', "dnn_version": '"9.12.0"'}
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "{gpu.name}" '
        "dnn_version_info {major: 9 minor: 12}"
    )
