"""Holds `mxfp4 check` against the model that vLLM's own loader builds, on one and two ranks.

    python -m tests.architectures.vllm_sweep [NAME ...]

The reference for the values is vLLM's unquantized model, since MXFP4 holds these weights exactly.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import transformers

from mxfp4_linear.tools.check import check
from mxfp4_linear.tools.convert import convert
from tests.architectures.tiny import CAUSAL, OTHERS, model_class, tiny_model
from tests.integrations.vllm import built
from tests.integrations.vllm.host import Host

LEAST_AGREEING = 30
# Where vLLM's model departs from what transformers' tells us. The values must still be right.
DEPARTURES = {
    "axk1": "it holds no second copy of kv_b_proj",
    "beam": "it fuses a gate with q, k and v",
    "gemma3n_text": "it repeats small layers on every rank",
    "gpt_bigcode": "it repeats the layers on every rank",
    "minicpm3": "it does not fuse latent attention's first layers",
    "modernbert-decoder": "it repeats the layers on every rank",
    "RobertaModel": "it divides the table of positions, and has no pooler",
    "youtu": "it does not fuse latent attention's first layers",
    "zamba2": "its shared block has no number in its prefix, so packed weights are expanded",
}
NEED_A_GPU = ("zaya",)  # its experts go to vLLM's kernels


class Mispredicted(AssertionError):
    pass


class NotInVLLM(Exception):
    """vLLM does not build the tiny model on a CPU even without us."""


def survey(source, converted):
    """In vLLM's process: for each checkpoint, the shapes of our layers and the bytes of all."""
    try:
        stock = built.build(source, quantization=None)
    except Exception as error:
        raise NotInVLLM(f"{type(error).__name__}: {error}") from None
    folders = filter(None, (source, converted))
    return [built.inspect(lambda model: _compare(model, stock), folder) for folder in folders]


def _compare(model, stock):
    shapes, theirs = [], dict(stock.named_modules())
    for name, layer in model.named_modules():
        if not built.is_ours(layer):
            for key, tensor in layer.named_parameters(recurse=False):
                expected = getattr(theirs.get(name), key, tensor)
                assert torch.equal(tensor.nan_to_num(), expected.nan_to_num()), f"{name}.{key}"
        elif hasattr(layer, "moe_config"):
            for stack, expected in zip(*map(built.stacks_of, (layer, theirs[name])), strict=True):
                assert torch.equal(stack, expected), f"{name} has other values"
                shapes.append((name, *stack.shape[1:], len(stack)))
        else:
            matrix = built.matrix_of(layer)
            assert torch.equal(matrix, built.matrix_of(theirs[name])), f"{name} has other values"
            shapes.append((name, *matrix.shape, 1))
    return shapes, sum(tensor.nbytes for tensor in model.parameters())


@contextmanager
def ranks_of(count, folder):
    with ExitStack() as stack, ThreadPoolExecutor(count) as threads:
        logs = (folder / f"rank-{rank}-of-{count}.log" for rank in range(count))
        hosts = [stack.enter_context(Host(log, shows_log=False)) for log in logs]

        def on_each(function, *arguments):
            return list(threads.map(lambda host: host.call(function, *arguments), hosts))

        store = folder / f"store-{count}"
        list(threads.map(lambda r: hosts[r].call(built.join_ranks, store, r, count), range(count)))
        yield on_each


def judge(name, folder, on_ranks):
    """`on_ranks` has, for each number of ranks, what `ranks_of` gave."""
    source, converted = folder / "source", folder / "converted"
    tiny_model(name).save_pretrained(source)
    try:
        convert(source, converted, activations="bf16")
    except ValueError as error:
        assert "arrangement" in str(error)
        converted = None
    for tp, on_each in on_ranks.items():
        try:
            [results, *_] = on_each(survey, source, converted)
        except NotInVLLM:
            if tp == 1:
                raise
            continue
        for checkpoint, (shapes, size) in zip((source, converted), results, strict=False):
            _require_predicted(check(checkpoint, "cpu", tp), shapes, size)


def _require_predicted(preflight, shapes, size):
    assert preflight.ok, preflight.problems
    layers = [(x.name, x.n, x.k, x.count) for x in preflight.layers]
    ours, theirs = (Counter(layer[1:] for layer in each) for each in (layers, shapes))

    def only(listed, extra):
        return sorted(
            {(name.rpartition(".")[2], *rest) for name, *rest in listed if (*rest,) in extra}
        )

    differences = f"check has {only(layers, ours - theirs)}, vLLM {only(shapes, theirs - ours)}"
    if ours != theirs:
        raise Mispredicted(f"on {preflight.tp} ranks {differences}")
    ratio = preflight.weight_bytes_per_gpu / size
    if not 0.9 < ratio < 1.1:
        raise Mispredicted(f"on {preflight.tp} ranks check counts {ratio:.2f} of the memory")


def known_to_vllm():
    from vllm import ModelRegistry

    return list(ModelRegistry.models)


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        on_ranks = {tp: stack.enter_context(ranks_of(tp, Path(scratch))) for tp in (1, 2)}
        [known] = on_ranks[1](known_to_vllm)
        for name in names:
            if getattr(model_class(name), "__name__", None) not in known or name in NEED_A_GPU:
                continue
            try:
                tiny_model(name)
            except Exception:
                continue
            try:
                judge(name, Path(scratch, name), on_ranks)
                verdict, detail = "agrees", ""
            except NotInVLLM as error:
                verdict, detail = "does not build in stock vLLM", error
            except Mispredicted as error:
                verdict = "departs" if name in DEPARTURES else "DIFFERS"
                detail = DEPARTURES.get(name, error)
            except Exception as error:
                verdict, detail = "DIFFERS", f"{type(error).__name__}: {error}"
            counts[verdict] += 1
            print(f"{name}: {verdict}", " ".join(str(detail).split())[:330], flush=True)
    print(dict(counts))
    return counts["DIFFERS"] > 0 or counts["agrees"] < min(LEAST_AGREEING, len(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*CAUSAL, *OTHERS]))
