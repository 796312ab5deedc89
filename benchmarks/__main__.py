"""Runs the benchmarks on whatever backend is present: `python -m benchmarks [NAME...]`."""

import argparse
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import hardware

NAMES = (
    "update",
    "step",
    "versus_expert",
    "budget",
    "frozen",
    "sharded",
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

if len(args.names) == 1:
    print(hardware())
    main = importlib.import_module(f"benchmarks.{args.names[0]}").main
    main(**({"text": args.text} if "text" in inspect.signature(main).parameters else {}))
else:
    # Each gets its own process, because a child process starts with its parent's peak memory.
    text = ["--text", args.text] if args.text else []
    for name in args.names or NAMES:
        subprocess.run([sys.executable, "-m", "benchmarks", name, *text], check=True)
