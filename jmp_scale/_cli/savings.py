"""What the demo's step would cost on an accelerator."""

from collections.abc import Mapping
from typing import Any

import jax

import jmp_scale as jms
from jmp_scale._common.report import table
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import named

_NEED_BLACKWELL = ("mixed_mxfp8", "mixed_nvfp4")


def print_savings(steps: Mapping[str, tuple[Any, ...]], policy: str) -> None:
    """Compares two steps, each a function and its arguments. The second is the float32 one."""
    target = None  # An attached accelerator is the one that the user cares about.
    if jax.default_backend() == "cpu":
        candidates = ("b200" if policy in _NEED_BLACKWELL else "h100", "v6e")
        target = next((name for name in candidates if not missing_compiler(named(name))), None)
        if target is None:
            print(
                "\nTo see what this step would save on a GPU, which you need not have, run this in "
                'a clone on Linux:\npip install ".[gpu-compiler]"'
            )
            return
    costs = {}
    for name, step in steps.items():
        report = jms.estimate(*step, target=target, donate_argnums=0)
        assert report.temporary_bytes is not None and report.bytes_moved is not None
        costs[name] = report.temporary_bytes / 2**20, report.bytes_moved / 2**20
    rows = [(name, *(f"{x:.1f}" for x in figures)) for name, figures in costs.items()]
    ratios = (f"{mixed / full:.2f}" for mixed, full in zip(*costs.values(), strict=True))
    print(f"\nThe same step on one {report.target} ({report.basis}):\n")
    print(table(("policy", "temporary MiB", "MiB moved"), [*rows, ("over float32", *ratios)]))
