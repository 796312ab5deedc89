"""The command line."""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp

import jmp_scale as jms

EIGHT_BIT = ["mixed_float8", "mixed_float8_rowwise", "mixed_int8", "mixed_mxfp8"]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.smollm2",
        description="Fine-tunes SmolLM2-135M-Instruct in mixed precision.",
    )
    add = parser.add_argument
    add("--lora", action="store_true", help="train low-rank adapters, and freeze the model")
    add("--quantize", choices=["nf4", "int8"], help="store the frozen layers in this format")
    add("--merge", type=Path, metavar="FILE", help="write bfloat16 weights with the adapters added")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to train on (default: a few chats)")
    add("--prompt", help="a question to answer, or with --text, a text to continue")
    add("--steps", type=int, default=20, help="the step to stop at (default: 20)")
    add("--batch-size", type=int, default=4, help="rows in a batch (default: 4)")
    add("--length", type=int, help="tokens in a row of --text (default: 128)")
    add("--learning-rate", type=float, help="AdamW's rate (default: 1e-4, or 1e-3 with --lora)")
    add("--checkpoint", type=Path, metavar="DIR", help="a folder to save to and resume from")
    add("--target", help="the accelerator to fit the step to, such as h100 (default: this device)")
    add("--memory", help='the most that the step may take, such as "4 GiB" (default: all there is)')
    add("--calibrate", choices=EIGHT_BIT, help="train with this 8-bit policy where it is accurate")
    add(
        "--tolerance", type=float, help="the gradient error that --calibrate allows (default: 0.05)"
    )
    add("--small", action="store_true", help="cut the model to 2 layers and 2,048 tokens, to test")
    args = parser.parse_args(argv)

    if args.length is not None and args.text is None:
        parser.error("--length needs --text")
    if args.tolerance is not None and args.calibrate is None:
        parser.error("--tolerance needs --calibrate")
    for name in ("quantize", "merge"):
        if getattr(args, name) and not args.lora:
            parser.error(f"--{name} needs --lora")
    if args.merge and (args.merge.is_dir() or not args.merge.parent.is_dir()):
        parser.error(f"--merge must name a file in a folder that exists, got {args.merge}")
    if args.prompt == "":
        parser.error("--prompt is empty")
    defaults = {"length": 128, "learning_rate": 1e-3 if args.lora else 1e-4, "tolerance": 0.05}
    vars(args).update({name: x for name, x in defaults.items() if getattr(args, name) is None})
    bounds = {"steps": -1, "batch_size": 0, "length": 1, "learning_rate": 0, "tolerance": 0}
    for name, bound in bounds.items():
        if not bound < (value := getattr(args, name)) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above {bound}, got {value}")
    if args.text is not None:
        with blame("--text"):
            args.text = args.text.read_text(encoding="utf-8")
    if args.target is not None:
        with blame("--target"):  # A wrong name or a missing compiler shows now, not minutes later.
            jms.estimate(jnp.negative, jnp.ones(1), target=args.target)
    if args.memory is not None:
        with blame("--memory"):
            jms.Config(memory=args.memory)
    return args


@contextlib.contextmanager
def blame(option: str) -> Iterator[None]:
    """Turns an error into a one-line message about `option`, and exits."""
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {option}: {error}")
