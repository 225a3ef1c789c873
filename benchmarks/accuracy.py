"""Converts SmolLM2-135M-Instruct by each recipe, and scores the saved checkpoint.

    python benchmarks/accuracy.py wikitext2-calibration.txt wikitext2-test.txt [--rows ROW ...]

It prints one JSON line for each row, and fails if one misses its target. The targets hold for
WikiText-2 (raw): the start of the validation split to calibrate on, and the test split to score.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from mxfp4_linear.tools.convert import convert
from mxfp4_linear.tools.eval import evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = {"calibration": "TEXT"}  # stands for the file on the command line
# Each row's options for `convert`, and its target.
ROWS = {
    "w4a4-nearest": ({"activations": "mxfp4"}, None),
    "w4a8-nearest": ({"activations": "mxfp8"}, None),
    "default": ({}, 0.38),
    "w4a4-wush-no-text": ({"transform": "wush"}, 0.40),
    "w4a4-hadamard": (TEXT | {"transform": "hadamard"}, 0.36),
    "w4a4-wush": (TEXT | {"transform": "wush"}, 0.25),
    "w4a4-wush-auto": ({"transform": "wush", "calibration": "auto"}, 0.26),
    "mixed-wush": (TEXT | {"transform": "wush", "mxfp8_share": 0.25}, 0.19),
    "w4a8-hadamard": (TEXT | {"transform": "hadamard", "activations": "mxfp8"}, 0.125),
    "w4a16-hadamard": (TEXT | {"transform": "hadamard", "activations": "bf16"}, 0.11),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration")
    parser.add_argument("test")
    parser.add_argument("--rows", nargs="+", choices=ROWS, metavar="ROW")
    parser.add_argument("--keep", type=Path, help="a folder to leave the checkpoints in")
    args = parser.parse_args()
    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in args.rows or ROWS:
            options, target = ROWS[row]
            if TEXT.items() <= options.items():
                options = options | {"calibration": args.calibration}
            dest, began = Path(args.keep or scratch, row), time.process_time()
            convert(MODEL, dest, **options)
            line = {
                "row": row,
                "convert_cpu_s": round(time.process_time() - began),
                "target": target,
            }
            result = evaluate(dest, args.test, reference=MODEL)
            for key in "kl", "kl_se", "perplexity", "top1_agreement":
                line[key] = round(getattr(result, key), 4)
            print(json.dumps(line), flush=True)
            if target and result.kl > target:
                missed.append(row)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
