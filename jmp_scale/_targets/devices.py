"""The accelerators, from their makers' published figures.

Rates are dense peaks for one JAX device, and a link's rate is for one direction.
"""

import dataclasses
import os
import re
from collections.abc import Mapping

import jax

_GIB, _GIGA, _TERA = 2**30, 10**9, 10**12
FRACTION = "XLA_CLIENT_MEM_FRACTION"


@dataclasses.dataclass(frozen=True)
class Rates:
    """What a roofline needs: bytes a second, and operations a second in each arithmetic."""

    memory: float
    link: float
    operations: Mapping[str, float]
    host: float = 50 * _GIGA  # PCIe 5, less its overhead.
    network: float = 50 * _GIGA  # Between hosts, each device has a card of 400 Gbit/s.
    per_host: int = 8


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    platform: str
    memory_bytes: int | None
    rates: Rates | None

    @property
    def usable_bytes(self) -> int | None:
        """The memory that JAX can use. An attached device reports no more than that."""
        return self.memory_bytes


@dataclasses.dataclass(frozen=True)
class Gpu(Target):
    capability: float
    multiprocessors: int
    gigahertz: float
    l2_mib: int
    shared_kib: int

    @property
    def usable_bytes(self) -> int:
        default = 0.75 if jax.__version_info__ <= (0, 11, 2) else 0.95
        given = filter(None, map(os.environ.get, (FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION")))
        return int(float(next(given, default)) * (self.memory_bytes or 0))


@dataclasses.dataclass(frozen=True)
class Tpu(Target):
    device_kind: str
    torus_axes: int
    devices_per_chip: int = 1
    reserved_gib: float = 0

    @property
    def usable_bytes(self) -> int:
        return int((self.memory_bytes or 0) - self.reserved_gib * _GIB)


def _rates(memory: float, link: float, **teraflops: float) -> Rates:
    return Rates(memory * _GIGA, link * _GIGA, {k: v * _TERA for k, v in teraflops.items()})


def _gpu_rates(memory: float, link: float, half: float, **teraflops: float) -> Rates:
    return _rates(memory, link, float16=half, bfloat16=half, tf32=half / 2, **teraflops)


def _tpu_rates(memory: float, link: float, half: float, **teraflops: float) -> Rates:
    # At the highest precision, a float32 product takes six bfloat16 passes.
    rates = _rates(memory, link, bfloat16=half, float32=half / 6, **teraflops)
    return dataclasses.replace(rates, per_host=2**16)  # The links of a slice span its hosts.


_HOPPER = _gpu_rates(3350, 450, 989, int8=1979, float8=1979, float32=67, float64=67)
_HOPPER_3E = dataclasses.replace(_HOPPER, memory=4800 * _GIGA)
_BLACKWELL = _gpu_rates(
    7700, 900, 2250, int8=4500, float8=4500, float4=9000, float32=75, float64=37
)


def _on_pcie(generation: int, rates: Rates) -> Rates:
    rate = rates.host / 2 ** (5 - generation)
    return dataclasses.replace(rates, host=rate, network=rate)


_AMPERE = _on_pcie(4, _gpu_rates(2039, 300, 312, int8=624, float32=19.5, float64=19.5))
_AMPERE_40 = dataclasses.replace(_AMPERE, memory=1555 * _GIGA)
# These have no links but PCIe. A GeForce's rates are those with float32 sums.
_4090 = _on_pcie(4, _gpu_rates(1008, 32, 165, int8=661, float8=330, float32=82.6, float64=1.3))
_5090 = _gpu_rates(1792, 64, 210, int8=838, float8=419, float4=1676, float32=105, float64=1.6)
_L4 = _on_pcie(4, _gpu_rates(300, 32, 121, int8=242, float8=242, float32=30.3, float64=0.5))
_L40S = _on_pcie(4, _gpu_rates(864, 32, 362, int8=733, float8=733, float32=91.6, float64=1.4))
_T4 = _on_pcie(3, _rates(320, 16, float16=65, int8=130, float32=8.1, float64=0.25))
_V5E = _tpu_rates(819, 200, 197, int8=393, int4=788)
_V5P = _tpu_rates(2765, 600, 459, int8=918, int4=1840)
_V6E = _tpu_rates(1638, 400, 918, int8=1836, int4=3680, float8=918)
_TPU7X = _tpu_rates(7380 / 2, 600 / 2, 2307 / 2, float8=4614 / 2)  # JAX sees each half of a chip.

TARGETS: Mapping[str, Gpu | Tpu] = {
    target.name: target
    for target in (
        # The first five are the SXM boards. Memory is about what the driver reports.
        Gpu("a100", "gpu", 80 * _GIB, _AMPERE, 8, 108, 1.41, 40, 164),
        Gpu("h100", "gpu", 80 * _GIB, _HOPPER, 9, 132, 1.98, 50, 228),
        Gpu("h200", "gpu", 140 * _GIB, _HOPPER_3E, 9, 132, 1.98, 50, 228),
        Gpu("b200", "gpu", 179 * _GIB, _BLACKWELL, 10, 148, 1.965, 126, 228),
        Gpu("a100-40gb", "gpu", 40 * _GIB, _AMPERE_40, 8, 108, 1.41, 40, 164),
        Gpu("l40s", "gpu", 45 * _GIB, _L40S, 8.9, 142, 2.52, 96, 100),
        Gpu("l4", "gpu", 45 * _GIB // 2, _L4, 8.9, 58, 2.04, 48, 100),
        Gpu("t4", "gpu", 15 * _GIB, _T4, 7.5, 40, 1.59, 4, 65),
        Gpu("rtx4090", "gpu", 24 * _GIB, _4090, 8.9, 128, 2.52, 72, 100),
        Gpu("rtx5090", "gpu", 32 * _GIB, _5090, 12, 170, 2.41, 96, 100),
        Tpu("v5e", "tpu", 16 * _GIB, _V5E, "TPU v5 lite", 2),
        Tpu("v5p", "tpu", 95 * _GIB, _V5P, "TPU v5", 3),
        Tpu("v6e", "tpu", 32 * _GIB, _V6E, "TPU v6 lite", 2, reserved_gib=0.76),
        Tpu("tpu7x", "tpu", 96 * _GIB, _TPU7X, "TPU7x", 3, devices_per_chip=2, reserved_gib=1.26),
    )
}


def named(target: str) -> Gpu | Tpu:
    if not isinstance(target, str) or target.lower() not in TARGETS:
        raise ValueError(
            f"target must be one of {', '.join(TARGETS)}, or None for the attached device; got "
            f"{target!r}."
        )
    return TARGETS[target.lower()]


def attached(device: jax.Device) -> Target:
    """Describes a device that is present. One that is not in the table has no rates."""
    if device.platform == "cpu":
        return _this_cpu()
    kind = device.device_kind
    words = re.findall(r"\w+", kind.lower().replace("rtx ", "rtx"))
    if {"a100", "40gb"} <= set(words):
        words = ["a100-40gb"]
    matches = (
        t.rates
        for t in TARGETS.values()
        if (kind == t.device_kind if isinstance(t, Tpu) else t.name in words)
    )
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return Target(kind, device.platform, limit, next(matches, None))


def _this_cpu() -> Target:
    """Nominal rates: a core that does 32 float32 operations a cycle at 3 GHz, and moves 10 GB/s."""
    cores = os.cpu_count() or 1
    memory = None
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    bandwidth, single = 10 * cores, 0.096 * cores
    rates = _rates(bandwidth, bandwidth, float32=single, float64=single / 2)
    return Target("cpu", "cpu", memory, rates)
