"""Transforms that are fitted as SGLang loads."""

import os
from functools import partial
from types import SimpleNamespace

import torch

from mxfp4_linear import load_model
from tests.integrations.sglang.test_twins import require_match
from tests.integrations.vllm.twins import MATCH, MISMATCH, MOE, gap, save_model


def decide_as_for_an_mi355x(caches):
    """Only the decisions are gfx950's. The CPU's kernels carry them out."""
    from mxfp4_linear.integrations.serving import intake
    from mxfp4_linear.planning.devices import family_named

    def fit(*arguments, original=intake.fit_checkpoint):
        print("this rank fits", flush=True)
        return original(*arguments)

    os.environ["XDG_CACHE_HOME"] = str(caches)
    intake.backends = SimpleNamespace(detect=lambda device: family_named("mi355x"))
    intake.fit_checkpoint = fit


def median_gap(decoded, twin):
    """Rounded activations let one flipped code move a token far."""
    gaps = [
        gap([([*prompt, *(token for token, _ in tokens[:step])], tokens[step : step + 1])], twin)
        for prompt, tokens in decoded
        for step in range(len(tokens))
    ]
    return torch.tensor(gaps).median().item()


def test_the_default_of_gfx950_is_one_fit_that_all_ranks_share(serve, tmp_path):
    save_model(tmp_path, "Llama")
    prepare = partial(decide_as_for_an_mi355x, tmp_path / "servers-cache")
    decoded, log = serve(tmp_path, prepare=prepare, tp_size=2)
    assert log.count("activations: mxfp4 x 8\n  transforms: per_block of 32 x 8") == 2
    assert log.count("this rank fits") == 1
    fitted = load_model(tmp_path, activations="mxfp4", transform="wush")
    found = (
        median_gap(decoded, fitted),
        median_gap(decoded, load_model(tmp_path, activations="mxfp4")),
    )
    print("median gap to load_model {:.1e}, and with no transform {:.1e}".format(*found))
    assert found[0] < MATCH < MISMATCH < found[1]


def test_on_gfx950_an_moe_takes_mxfp8_and_the_log_says_why(serve, tmp_path):
    save_model(tmp_path, **MOE)
    _, log = serve(tmp_path, prepare=partial(decide_as_for_an_mi355x, tmp_path))
    assert "activations: mxfp8 x 6" in log and "the model has routed experts" in log


def test_a_fit_that_is_asked_for_matches_load_models(serve, tmp_path):
    control = save_model(tmp_path, "Llama")
    decoded, _ = serve(tmp_path, {"transform": "wush"}, tp_size=2)
    require_match(decoded, load_model(tmp_path, transform="wush"), control)
