"""Two ranks of real vLLM linear layers on emulated MI355Xs. `test_vllm` runs this as a program."""

import json
import multiprocessing
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import LlamaConfig
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear

from mxfp4_linear.integrations.vllm.config import MXFP4Config
from mxfp4_linear.planning.amd.chips import ASM, DECODE, PREFILL
from tests.gfx950 import oracle
from tests.gfx950.cases import Case
from tests.gfx950.emulation import emulated

RANKS, TOKENS = 2, 257
HIDDEN, HEAD, QUERIES, KEYS = 576, 64, 16, 4
QKV, DOWN = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.down_proj"


def checkpoint_weight(case):
    """bf16 values that quantize to themselves."""
    values = oracle.dequantize(case.weight.codes.numpy(), case.weight.scales.numpy())
    return torch.from_numpy(values[:, : case.k]).bfloat16()


def fused_qkv(rank, settings):
    """(the loaded layer, this rank's input, the case that its output must match)"""
    sizes = [HEAD * QUERIES, HEAD * KEYS, HEAD * KEYS]
    whole = Case(TOKENS, sum(sizes), HIDDEN, bias=True)
    layer = QKVParallelLinear(whole.k, HEAD, QUERIES, KEYS, prefix=QKV, **settings)
    for name, tensor in ("weight", checkpoint_weight(whole)), ("bias", whole.bias_values):
        for part, values in zip("qkv", tensor.split(sizes), strict=True):
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, values, part)
    ours = torch.cat([rows.chunk(RANKS)[rank] for rows in torch.arange(whole.n).split(sizes)])
    return layer, whole.x, whole.select(torch.arange(TOKENS), ours)


def row_shard(rank, settings):
    """Each rank has 660 inputs, so the two share a block."""
    case = Case(TOKENS, HIDDEN, 1320)
    layer = RowParallelLinear(
        case.k, case.n, bias=False, reduce_results=False, prefix=DOWN, **settings
    )
    layer.weight.weight_loader(layer.weight, checkpoint_weight(case))
    case.x.chunk(RANKS, dim=1)[1 - rank].zero_()
    return layer, case.x.chunk(RANKS, dim=1)[rank], case


def run_rank(folder, rank):
    config = VllmConfig(
        parallel_config=ParallelConfig(tensor_parallel_size=RANKS),
        additional_config={"mxfp4_linear": {"activations": "mxfp4"}},
    )
    results = []
    with set_current_vllm_config(config), emulated() as gpu:
        init_distributed_environment(RANKS, rank, f"file://{folder}/ranks", rank, "gloo")
        initialize_model_parallel(RANKS)
        settings = {"params_dtype": torch.bfloat16, "quant_config": MXFP4Config()}
        settings["quant_config"].maybe_update_config(str(folder))
        for build in fused_qkv, row_shard:
            layer, x, case = build(rank, settings)
            for m in 1, TOKENS:
                gpu.launches.clear()
                y, _ = layer(x[:m])
                (gemm,) = (launch for launch in gpu.launches if launch.is_gemm)
                path = {"decode_kernel": DECODE, "prefill_kernel": PREFILL}.get(gemm.name, ASM)
                results.append([build.__name__, list(layer.codes.shape), path, case.wrong(y, path)])
    return results


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    LlamaConfig(
        hidden_size=HIDDEN,
        head_dim=HEAD,
        num_attention_heads=QUERIES,
        num_key_value_heads=KEYS,
        intermediate_size=1320,
        num_hidden_layers=1,
    ).save_pretrained(folder)
    with multiprocessing.get_context("fork").Pool(RANKS) as pool:
        by_rank = pool.map(partial(run_rank, folder), range(RANKS), chunksize=1)
    (folder / "results.json").write_text(json.dumps(by_rank))
