"""`jmp-scale analyze`: verdicts on training logs."""

import argparse
import dataclasses
import json
import warnings

from jmp_scale import dynamics
from jmp_scale.dynamics._plot import plot_analyses


def run(args: argparse.Namespace) -> int:
    options = {key: getattr(args, key) for key in ("format", "loss", "val_loss", "step", "decimal")}
    settings = {key: getattr(args, key) for key in ("window", "min_improvement", "min_plateau")}
    found = [(path, run) for path in args.logs for run in dynamics.read_log(path, **options)]
    if len({run.name for _, run in found}) < len(found):  # As for many a `metrics.csv`.
        name_of = lambda path, run: str(path) if run.name == path.name else f"{path}: {run.name}"
        found = [(path, dataclasses.replace(run, name=name_of(path, run))) for path, run in found]
    analyses = [dynamics.analyze(run, **settings) for _, run in found]
    comparisons = []
    if args.reference:
        reference, *others = dynamics.read_log(args.reference, **options)
        if others:
            raise ValueError(f"--reference needs a log of one run, but it has {len(others) + 1}.")
        comparisons = [dynamics.compare(run, reference) for _, run in found]
    if args.plot:
        if args.plot.exists() and any(
            map(args.plot.samefile, filter(None, [*args.logs, args.reference]))
        ):
            raise ValueError("--plot names one of the logs, and would overwrite it.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # A name in a script that the font lacks.
            plot_analyses(analyses).savefig(args.plot, format=args.plot.suffix[1:] or "png")
    if args.json:
        runs = [
            {"file": str(path), **a.to_dict()} for (path, _), a in zip(found, analyses, strict=True)
        ]
        for entry, comparison in zip(runs, comparisons, strict=False):
            entry["comparison"] = comparison.to_dict()
        print(json.dumps({"runs": runs}, indent=2, allow_nan=False))
    else:
        print("\n\n".join(map(str, [*analyses, *comparisons])))
    return int(args.fail_on_divergence and any(a.status == "diverging" for a in analyses))
