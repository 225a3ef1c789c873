"""Whatever the sizes, ranks and routing, what the ranks give adds up to the whole layer's."""

import tempfile

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear.integrations.serving import parameters
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.integrations.serving.experts import ExpertsShard, Place
from mxfp4_linear.integrations.serving.shards import SCALES, Columns, Shard
from mxfp4_linear.integrations.transformers.mapping import open_map
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from tests import checkpoints, oracle
from tests.fuzzing import seeded
from tests.integrations.vllm.twins import encode


@seeded(150)
@given(st.integers(1, 40), st.integers(1, 100), st.integers(1, 8), st.booleans())
def test_a_linear_layers_shards(n, width, ranks, is_packed):
    torch.manual_seed(0)
    k = width * ranks
    is_packed &= k % 32 == 0
    # A shard that began its blocks elsewhere would give these columns other scales.
    weight, x = torch.randn(n, k) * torch.randn(k).exp(), torch.randn(3, k)
    stored = {"weight": weight}
    if is_packed:
        stored = dict(zip(("weight", SCALES), encode(weight), strict=False))
    recipe, total = Recipe("mxfp4" if is_packed else None, "bf16", "even", None), 0
    for rank, own in enumerate(x.split(width, dim=1)):
        shard = Shard("layer", recipe, n, 1, Columns(k, rank, ranks))
        wanted = shard.matrices(torch.float32).items()
        tensors = {name: stored[name][:, list(matrix.columns)] for name, matrix in wanted}
        total += parameters.run_linear(own, shard.finish(tensors, False), shard.columns.padding)
    oracle.assert_linear(total, x, oracle.mxfp4(oracle.numbers(weight)))


@seeded(25)
@given(
    st.sampled_from(["qwen3_moe", "gpt_oss", "llama4_text"]),  # apart, interleaved, stacked
    st.lists(st.integers(0, 2), min_size=2, max_size=5),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_routed_experts_shards(architecture, homes, blocks, ranks, is_packed, random):
    """`homes` are the groups that hold each expert, and `ranks` divide each expert's width."""
    count, width = len(homes), 32 * blocks
    sizes = {"num_local_experts": count, "intermediate_size": width}
    if architecture == "qwen3_moe":
        sizes = {"num_experts": count, "moe_intermediate_size": width}
    model = checkpoints.tiny_model(architecture, torch.float32, num_hidden_layers=1, **sizes)
    x, weights = torch.randn(6, 64), torch.rand(6, 3)
    ids = torch.tensor([[random.randrange(-1, count) for _ in range(3)] for _ in range(6)])
    with tempfile.TemporaryDirectory() as folder:
        source = checkpoints.save(model, f"{folder}/source")
        if is_packed:
            checkpoints.convert(source, source := f"{folder}/dest")
        layout, total = open_map(source), torch.zeros_like(x)
        name = "swiglu_oai" if architecture == "gpt_oss" else "silu"
        for home in set(homes):
            own = [number for number in range(count) if homes[number] == home]
            random.shuffle(own)
            places = torch.tensor([own.index(e) if e in own else -1 for e in range(count)])
            for rank in range(ranks):
                place = Place({number: slot for slot, number in enumerate(own)}, rank, ranks)
                if packed := loaded(layout, place, name, random):
                    total += experts_op.experts(x, ids, weights, packed, places)
    expected = by_transformers(checkpoints.twin(model), x, ids, weights)
    np.testing.assert_allclose(total, expected, atol=1e-5, rtol=1e-5)


def loaded(layout, place, nonlinearity, random):
    parts = [entry for entry in layout.entries.values() if entry.expert]
    recipe = Recipe(parts[0].matrix.storage, "bf16", "even", None)
    shard = ExpertsShard("experts", layout.checkpoint, parts, recipe, place)
    if shard.is_idle:
        return None
    shard.open(torch.device("cpu"), torch.float32, None)
    keys = sorted(shard.awaited)
    for key in random.sample(keys, len(keys)):
        shard.take(key, layout.checkpoint.tensors[key].read())
    shard.require_whole()
    return shard.finish(Nonlinearity.named(nonlinearity), False)


@torch.no_grad()
def by_transformers(twin, x, ids, weights):
    """Each expert on every token, and then the slots' sum."""
    experts = next(module for name, module in twin.named_modules() if name.endswith(".experts"))
    count, ones = len(experts.down_proj), torch.ones(len(x), 1)
    if type(experts).__name__ == "Llama4TextExperts":
        each = experts(x.repeat(count, 1)).view(count, *x.shape)
    else:
        each = torch.stack([experts(x, (ones * e).long(), ones) for e in range(count)])
    chosen = each[ids, torch.arange(len(x))[:, None]]
    return (chosen * (weights * (ids >= 0))[..., None]).sum(1)
