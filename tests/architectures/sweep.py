"""Takes one architecture through every way into MXFP4, and says how it fared.

python -m tests.architectures.sweep [NAME ...]
"""

import copy
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from mxfp4_linear import MXFP4Experts, MXFP4Linear, load_model, quantize_model
from mxfp4_linear.integrations.transformers.assembly import Filler, choose_layers
from mxfp4_linear.integrations.transformers.fitting import Treatment
from mxfp4_linear.integrations.transformers.mapping import open_map
from mxfp4_linear.integrations.transformers.streaming import StreamedModel
from mxfp4_linear.tools.check import check
from mxfp4_linear.tools.convert import convert
from tests.architectures.tiny import CAUSAL, OTHERS, outputs, tiny_model

LEAST_RIGHT, LEAST_QUANTIZED = 0.95, 0.7
REFUSAL = "are in an arrangement that is not supported"


def gap(model, expected):
    return ((outputs(model) - expected).norm() / expected.norm()).item()


def swapped(model):
    found = model.named_modules(remove_duplicate=False)
    return {name: m for name, m in found if isinstance(m, MXFP4Linear | MXFP4Experts)}


def _matrices(module):
    return module.dequantize() if isinstance(module, MXFP4Experts) else [module.dequantize()]


def weights_in(model):
    return sum(w.numel() for m in set(swapped(model).values()) for w in _matrices(m))


def judge(source, folder):
    """ "right" or "refused". Anything else raises."""
    expected = outputs(source)
    source.save_pretrained(folder / "source")
    ways = {
        "convert": lambda: convert(folder / "source", folder / "converted", activations="bf16"),
        "load_model": lambda: load_model(folder / "source", "cpu", "bf16"),
        "quantize_model": lambda: quantize_model(copy.deepcopy(source), activations="bf16"),
    }
    results, refusals = {}, {}
    for name, way in ways.items():
        try:
            results[name] = way()
        except ValueError as error:
            if REFUSAL not in str(error):
                raise
            refusals[name] = error
    preflight = check(folder / "source", "cpu")
    assert preflight.ok, preflight.problems
    if refusals:
        assert not results, f"only {list(refusals)} refuse it"
        return "refused"
    report = results.pop("convert")
    for name in list(results):
        results[name].save_pretrained(folder / name)
    results |= {f"{name}, saved": load_model(folder / name) for name in (*results, "converted")}
    _require_agreement(results, report, preflight, check(folder / "converted", "cpu"))
    for name, model in results.items():
        assert gap(model, expected) < 1e-4, f"{name} is off by {gap(model, expected):.1e}"
    _require_streaming(source, folder / "converted")
    _require_stock_right_or_refusing(type(source), folder / "converted", expected)
    model = results["load_model"]
    matrices = sum(p.numel() for p in source.parameters() if p.dim() > 1)
    towers = sum(p.numel() for n, p in source.named_parameters() if _is_tower(n) and p.dim() > 1)
    share = weights_in(model) / (matrices - towers)
    assert share >= LEAST_QUANTIZED, f"only {share:.0%} is quantized"
    for layer in set(swapped(model).values()):
        for codes in (b for name, b in layer.named_buffers() if name.endswith("codes")):
            codes ^= 0x88  # every sign
    assert not gap(model, expected) < 1e-3, "the outputs do not depend on the MXFP4 layers"
    return "right"


def _is_tower(name):
    return any(word in name for word in ("vision", "visual", "audio", "image", "projector"))


def _require_agreement(models, report, *preflights):
    paths = {name: set(swapped(model)) for name, model in models.items()}
    for name, own in paths.items():
        assert own == paths["load_model"], f"{name} differs in {own ^ paths['load_model']}"
    written = sum(layer.n * layer.k for layer in report.layers)
    assert written == weights_in(models["load_model"])
    names = {layer.name for layer in report.layers}
    for preflight in preflights:
        assert preflight.ok, preflight.problems
        reasons = preflight.unquantized  # it names a block's experts as one
        found = {name: reasons.get(name) or reasons.get(name.rsplit(".", 2)[0]) for name in names}
        left = {name: why for name, why in found.items() if why}
        # A server may have reasons of its own, and must then give them.
        assert all("server" in why for why in left.values()), f"check leaves {left}"
        sizes = sum(layer.n * layer.k for layer in report.layers if layer.name not in left)
        assert sum(x.n * x.k * x.count for x in preflight.layers) == sizes


@torch.no_grad()
def _require_streaming(source, folder):
    """`eval` runs a causal model a block at a time, and on several windows at once."""
    if not source.can_generate() or source.config.is_encoder_decoder:
        return
    layout, tokens = open_map(folder), torch.arange(5, 37).view(2, 16)
    filler = Filler(choose_layers(layout), Treatment("bf16", False, "none"), "even")
    logits = StreamedModel(layout, filler, torch.float32, torch.device("cpu")).run(
        tokens, lambda *_: None
    )(1)
    expected = source(input_ids=tokens[1:], use_cache=False).logits[0]
    assert (logits - expected).norm() < 1e-4 * expected.norm(), "streaming changes the logits"


def _require_stock_right_or_refusing(model_class, folder, expected):
    try:
        got = outputs(model_class.from_pretrained(folder, dtype=torch.float32).float())
    except Exception:
        return
    error = ((got - expected).norm() / expected.norm()).item()
    assert error < 1e-4, f"stock transformers loads the checkpoint, and is off by {error:.1e}"


def fare(name):
    try:
        source = tiny_model(name)
        assert outputs(source).isfinite().all()
    except Exception as error:
        return "does not build", f"{type(error).__name__}: {error}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            return judge(source, Path(folder)), ""
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return (
                "WRONG",
                f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})",
            )


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts = Counter()
    for name in names:
        verdict, detail = fare(name)
        counts[verdict] += 1
        if verdict != "right":
            print(f"{name}: {verdict}", " ".join(detail.split())[:300], flush=True)
    share = counts["right"] / (counts.total() - counts["does not build"])
    print(f"transformers {transformers.__version__}: {dict(counts)}; {share:.1%} are right")
    return counts["WRONG"] > 0 or share < LEAST_RIGHT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*CAUSAL, *OTHERS]))
