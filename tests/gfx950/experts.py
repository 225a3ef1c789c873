"""Run one layer of MXFP4Experts on an emulated AMD GPU, and compare it with the oracle."""

import argparse
import json
import sys
from dataclasses import asdict

from mxfp4_linear.notices import logger
from mxfp4_linear.planning import devices
from mxfp4_linear.planning.experts import choose
from mxfp4_linear.tools.shapes import ExpertsShape
from tests.expert_cases import Case, problem_of
from tests.gfx950.emulation import emulated
from tests.gfx950.report import emulated_family, work_done
from weight_tools.codec import ACTIVATIONS


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.gfx950.experts", description=__doc__)
    for size in "M", "E", "TOP_K", "H", "I":
        parser.add_argument(size.lower(), metavar=size, type=int)
    parser.add_argument("--activations", choices=("auto", *ACTIVATIONS), default="auto")
    parser.add_argument("--device", default="mi355x", help="mi355x or mi300x")
    return parser.parse_args(arguments)


def run(options):
    family = emulated_family(options.device)
    activations = devices.resolve_activations(options.activations, family)
    ExpertsShape(options.m, options.e, options.top_k, options.h, options.i).problem(
        activations
    )  # checks limits
    case = Case(options.e, options.top_k, options.h, options.i, activations)
    with emulated(family.name, aiter=False) as gpu:
        module, inputs = case.module(), case.tokens(options.m)
        if module.packed.up.spec.target != family:
            raise ValueError("the kernels failed their check at load")
        gpu.launches.clear()
        y, plan = module(*inputs), choose(problem_of(module, *inputs[:2]), family)
    matches = not case.wrong(y, *inputs).any()
    return {"path": plan.path, "matches": matches, "plan": asdict(plan), **work_done(gpu)}


def main(arguments=None):
    try:
        result = run(parse_arguments(arguments))
    except ValueError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(result))
    sys.exit(not result["matches"])


if __name__ == "__main__":
    logger.addFilter(lambda record: "aiter is not installed" not in record.getMessage())
    main()
