"""The command line."""

import argparse
import math
import sys

from benchmarks.accelerator.parts import PARTS, SECONDS, main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--small", action="store_true", help="small models, as on a CPU")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {PARTS}")
    if not 0 < options.seconds < math.inf:
        parser.error(f"--seconds must be positive and finite, got {options.seconds}")
    problems = main(options.parts or PARTS, options.small, options.seconds)
    print("", *(f"FAILED: {line}" for line in problems) if problems else ["Passed."], sep="\n")
    sys.exit(bool(problems))
