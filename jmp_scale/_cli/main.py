"""Parses the command line and turns bad input into one-line errors."""

import argparse
import importlib
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from jmp_scale._common.report import printable
from jmp_scale._precision.policy import MIXED

_POLICIES = ("mixed", *MIXED, "float32")


def _policy(name: str) -> str:
    return f"mixed_{name}" if f"mixed_{name}" in _POLICIES else name


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text!r}")
    return int(text)


def _non_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number, 0 or more, got {text!r}")


def _add_demo(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=Path, metavar="TEXT", help="a text file (default: built-in prose)")
    text = '"mixed" picks the 16-bit format for this device (default: %(default)s)'
    add("--policy", type=_policy, choices=_POLICIES, default="mixed_float16", help=text)
    add("--per-matmul-scale", action="store_true", help="scale each matmul, and not the loss")
    text = "under 32, the weights are stored in 16 bits (default: 32)"
    add("--master-bits", type=int, choices=(32, 24, 16), default=32, help=text)
    text = "how AdamW's moments are stored (default: 32)"
    add("--moment-bits", type=int, choices=(32, 16, 8), default=32, help=text)
    add("--steps", type=_count, default=500, help="training steps (default: %(default)s)")
    add("--learning-rate", type=_non_negative, default=5e-3, help="the peak (default: %(default)s)")
    add("--seed", type=int, default=0, help="for the weights and batches (default: %(default)s)")
    add("--log", type=Path, metavar="FILE", help="write one JSON line for each step")


def _add_analyze(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", type=Path, metavar="LOG", help="CSV, JSON, console or TensorBoard")
    add("--json", action="store_true", help="print strict JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the runs, as PNG, SVG or PDF")
    add("--reference", type=Path, metavar="LOG", help="a float32 run to compare each run with")
    add("--fail-on-divergence", action="store_true", help="exit with 1 if a run is diverging")
    add = parser.add_argument_group("reading, in place of what is found").add_argument
    add("--format", choices=("csv", "jsonl", "json", "console", "tensorboard"))
    add("--loss", action="append", default=[], metavar="COLUMN", help="repeat it to sum parts")
    add("--val-loss", action="append", default=[], metavar="COLUMN")
    add("--step", metavar="COLUMN")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','")
    add = parser.add_argument_group("judging").add_argument
    add("--window", type=_count, default=20, help="fewest points in a trend (default: 20)")
    add("--min-improvement", type=_non_negative, default=0.001, help="a share (default: 0.001)")
    add("--min-plateau", type=_count, default=10, help="fewest points in one (default: 10)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jmp-scale", description="Mixed precision for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_demo(commands.add_parser("demo", help="train a small transformer beside float32"))
    _add_analyze(commands.add_parser("analyze", help="tell from logs whether runs are healthy"))
    args = parser.parse_args(argv)
    # A user's text may not fit the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported late, so that each command loads only what it needs.
        return importlib.import_module(f"jmp_scale._cli.{args.command}").run(args)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, ImportError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"jmp-scale: error: {printable(message)}", file=sys.stderr)
    return 2
