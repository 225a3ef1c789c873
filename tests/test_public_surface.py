"""The names that the user docs show. Programs are written against them, so they stay."""

import importlib
import inspect
import subprocess
import sys

import pytest
import typer

from mxfp4_linear import cli

# Before the star, arguments keep their positions too.
FUNCTIONS = {
    "weight_tools:quantize": "w rule",
    "weight_tools:dequantize": "q dtype",
    "weight_tools:MXFP4Tensor": "codes scales shape",
    "mxfp4_linear:MXFP4Linear": "weight bias * activations transform batch_invariant dtype",
    "mxfp4_linear:MXFP4Linear.from_linear": "linear activations rule transform batch_invariant",
    "mxfp4_linear:MXFP4Linear.dequantize": "self",
    "mxfp4_linear:MXFP4Linear.quantized_weight": "self",
    "mxfp4_linear:MXFP4Linear.warm_up": "self max_tokens dtype",
    "mxfp4_linear:MXFP4Experts": (
        "up down up_bias down_bias nonlinearity activations "
        "* limit alpha beta transform weights_on_input batch_invariant"
    ),
    "mxfp4_linear:MXFP4Experts.from_weights": (
        "up down up_bias down_bias nonlinearity activations * rule transform options"
    ),
    "mxfp4_linear:MXFP4Experts.forward": "self x ids weights expert_map",
    "mxfp4_linear:MXFP4Experts.dequantize": "self",
    "mxfp4_linear:MXFP4Experts.quantized_weights": "self",
    "mxfp4_linear:MXFP4Experts.warm_up": "self max_tokens top_k dtype * route",
    "mxfp4_linear:block_transform": "x matrices transposed out_dtype",
    "mxfp4_linear:plan": (
        "m n k device activations * dtype bias transform_block batch_invariant unavailable "
        "compute_units"
    ),
    "mxfp4_linear.planning:Plan": (
        "path block_m block_n block_k split_k warps stages fused source evidence"
    ),
    "mxfp4_linear:disable": "names",
    "mxfp4_linear:use_table": "path shipped",
    "mxfp4_linear:load_model": (
        "name_or_folder device activations * dtype rule transform ignore progress keywords"
    ),
    "mxfp4_linear:MXFP4LinearConfig": "activations * rule transform ignore",
    "mxfp4_linear:quantize_model": "model ignore activations * rule transform progress",
    "mxfp4_linear:save_model": "model save_directory format",
    "mxfp4_linear.tools.convert:convert": (
        "source dest * calibration windows window_size device dry_run revision progress recipe"
    ),
    "mxfp4_linear.tools.check:check": "model device tp * activations ignore transform revision",
    "mxfp4_linear.tools.eval:evaluate": (
        "model text * reference activations rule transform windows window_size device progress "
        "revision reference_revision"
    ),
    "mxfp4_linear.tools.generate:generate": (
        "model prompt * max_new_tokens activations device system temperature top_p seed revision"
    ),
    "mxfp4_linear.rows:sum": "x dim keepdim",
    "mxfp4_linear.rows:min": "x dim keepdim",
    "mxfp4_linear.rows:max": "x dim keepdim",
    "mxfp4_linear.rows:argmin": "x dim keepdim",
    "mxfp4_linear.rows:argmax": "x dim keepdim",
    "mxfp4_linear.rows:softmax": "x dim",
    "mxfp4_linear.rows:rms_norm": "x weight eps * residual",
    "mxfp4_linear.rows:layer_norm": "x weight bias eps * residual",
}
COMMANDS = {
    "generate": "model --prompt --max-new-tokens --activations --device "
    "--system --temperature --top-p --seed --revision",
    "convert": (
        "source dest --activations --rule --transform --calibration --windows --window-size "
        "--mxfp8-share --unquantized-share --ignore --format --device --dry-run --revision "
        "--json"
    ),
    "check": "model --device --tp --activations --transform --ignore --revision --json",
    "eval": (
        "model --text --reference --activations --rule --transform --windows --window-size "
        "--device --plot --max-kl --revision --reference-revision --json"
    ),
    "selftest": "--device --activations --report --json --tiles --no-tiles",
    "bench": (
        "model --shape --tp --tokens --activations --device --table --shipped-tables "
        "--no-shipped-tables --turns --plot --json --experts --report"
    ),
    "table": "reports --output",
    "tune": (
        "model --shape --tp --output --max-tokens --activations --device --candidates --jobs "
        "--json --experts"
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_arguments(name):
    module, _, path = name.partition(":")
    target = importlib.import_module(module)
    for attribute in path.split("."):
        target = getattr(target, attribute)
    parameters = inspect.signature(target).parameters
    positional, _, by_name = (part.split() for part in FUNCTIONS[name].partition("*"))
    assert list(parameters)[: len(positional)] == positional
    assert parameters.keys() >= set(by_name)
    added = parameters.keys() - {*positional, *by_name}
    assert all(parameters[new].default is not inspect.Parameter.empty for new in added)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_flags_and_has_an_example(name):
    command = typer.main.get_command(cli.app).commands[name]
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert flags >= set(COMMANDS[name].split())
    assert "Example" in command.help and f"mxfp4 {name}" in command.help


def test_help_does_not_wait_for_torch():
    code = "import sys, mxfp4_linear.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
