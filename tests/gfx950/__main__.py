"""Run one shape through MXFP4Linear on an emulated AMD GPU, and compare it with the oracle."""

import argparse
import json
import math
import sys
from dataclasses import asdict

from mxfp4_linear import plan
from mxfp4_linear.notices import logger
from mxfp4_linear.planning import devices
from mxfp4_linear.planning.amd.chips import ASM
from mxfp4_linear.planning.problem import DTYPES
from tests.gfx950.cases import Case
from tests.gfx950.emulation import emulated
from tests.gfx950.report import emulated_family, work_done
from weight_tools.codec import ACTIVATIONS
from weight_tools.transforms import hadamard

SAMPLE_ABOVE = 2**32  # products: about half a minute's work
SAMPLE = 4  # workgroups at each end of the grid


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.gfx950", description=__doc__)
    for size, meaning in ("m", "tokens"), ("n", "output features"), ("k", "input features"):
        parser.add_argument(size, metavar=size.upper(), type=int, help=meaning)
    parser.add_argument("--activations", choices=("auto", *ACTIVATIONS), help="default: W4A4")
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--transform", choices=("none", "hadamard"), default="none")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--device", default="mi355x", help="mi355x or mi300x")
    parser.add_argument("--no-aiter", action="store_true", help="as if aiter were not installed")
    parser.add_argument("--full", action="store_true", help="run every workgroup of a large GEMM")
    return parser.parse_args(arguments)


def run(options):
    sizes, family = (options.m, options.n, options.k), emulated_family(options.device)
    usual = "mxfp4" if family.has_scaled_cores else "auto"
    activations = devices.resolve_activations(options.activations or usual, family)
    matrix = hadamard() if options.transform == "hadamard" else None
    case = Case(*sizes, activations, options.bias, options.dtype, matrix)
    expected = plan(
        *sizes,
        family.name,
        activations,
        dtype=options.dtype,
        bias=options.bias,
        transform_block=0 if matrix is None else len(matrix),
        unavailable=(ASM,) if options.no_aiter else (),
    )
    with emulated(family.name, aiter=expected.path == ASM) as gpu:
        layer = case.layer()
        gpu.launches.clear()
        is_sampled = math.prod(sizes) > SAMPLE_ABOVE and not options.full
        gpu.sample = lambda launch: SAMPLE if is_sampled and launch.is_gemm else None
        y, chosen = layer(case.x), case.plan(layer)
        failed = case.problem(layer).unavailable - ({ASM} if expected.path != ASM else set())
    wrong = case.wrong_in_sample(y, chosen, gpu) if is_sampled else case.wrong(y, chosen.path)
    return {
        "path": chosen.path,
        # A path that failed the check at load is a mismatch, even though another stands in.
        "matches": not failed and not wrong,
        "results_checked": int(y.isnan().logical_not().sum()),
        "plan": asdict(chosen),
        **work_done(gpu),
    }


def main(arguments=None):
    try:
        result = run(parse_arguments(arguments))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(result))
    sys.exit(not result["matches"])


if __name__ == "__main__":
    # The notice would come whenever the ASM is not needed, since it is then not fetched.
    logger.addFilter(lambda record: "aiter is not installed" not in record.getMessage())
    main()
