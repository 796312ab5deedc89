"""`estimate` beside the real figures."""

import jax
import numpy as np

from benchmarks.harness import show
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import TARGETS


def named_target():
    """What a user without this card would name. None, the card itself, if there is no such name."""
    kind = jax.devices()[0].device_kind.lower()
    return next((n for n, t in TARGETS.items() if n in kind and not missing_compiler(t)), None)


def over(estimated, actual):
    return estimated / actual if estimated is not None and actual else None


def show_estimates(title, estimate, executables, times):
    """Runs after the timings are shown, so that an estimate that fails costs only itself."""
    try:
        reports = {name: estimate(name, target=named_target()) for name in executables}
    except Exception as error:
        yield f"{title}: estimate raised {error!r}"
        return
    rows, first = [], next(iter(reports))
    for name, report in reports.items():
        seconds = float(np.median(times[name]))
        held = executables[name].memory_analysis().temp_size_in_bytes
        ratios = over(report.seconds, reports[first].seconds), np.median(times[name] / times[first])
        errors = over(report.temporary_bytes, held), over(report.seconds, seconds), over(*ratios)
        rows.append((name, *errors, len(report.widened)))
    header = ("", "temporary memory", "time", f"time over {first}", "widened")
    show(f"{title}: estimate for {reports[first].target}, over the real figure", header, rows)
