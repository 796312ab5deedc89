"""Runs the benchmarks on whatever backend is present: `python -m benchmarks [NAME...]`."""

import argparse
import importlib
import inspect
from pathlib import Path

from benchmarks.harness import hardware

NAMES = (
    "update",
    "step",
    "compiled",
    "formats",
    "attention",
    "memory",
    "compile",
    "accuracy",
    "quality",
    "state",
    "calibrate",
    "diagnose",
    "logs",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)} (default: all)"
)
parser.add_argument("--text", type=Path, help="text for the language models (default: the demo's)")
args = parser.parse_args()
if unknown := set(args.names) - set(NAMES):
    parser.error(f"unknown benchmarks {sorted(unknown)}; choose from {NAMES}")

print(hardware())
for name in args.names or NAMES:
    main = importlib.import_module(f"benchmarks.{name}").main
    main(**({"text": args.text} if "text" in inspect.signature(main).parameters else {}))
