"""Other libraries' MXFP4 kernels for NVIDIA GPUs, each with its own heuristics."""

import copy
import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.tools.peers import Adapter, Variant
from weight_tools.codec import MXFP4Tensor

_VLLM_E2M1_TYPE_ID = 0x2000000010102


def humming(x: Tensor, weight: MXFP4Tensor, input_format: Any = None) -> Iterator[Variant]:
    """With N padded to 128 or 256, and with or without programmatic dependent launch."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def run(layer: Any, tuning: dict[str, Any], weights: tuple[Tensor, ...]) -> Tensor:
        y: Tensor = humming_forward(
            layer.humming_config,
            x,
            *weights,
            tuning_config=tuning,
            locks=layer.locks,
            weight_scale_2=getattr(layer, "weight_scale_2", None),
        )
        return y

    n, k = weight.shape
    for padding in (128, 256) if -n % 128 != -n % 256 else (256,):
        layer = HummingLayer(
            n,
            k,
            {"quant_method": "mxfp4"},
            input_format,
            torch_dtype=x.dtype,
            pad_n_to_multiple=padding,
            pad_k_to_multiple=128,
        ).to(x.device)
        layer.load_from_tensors({"weight": weight.codes, "weight_scale": weight.scales})
        layer.transform()
        # Asking for this M alone spares compiling Humming's choice for every other.
        tuning = dict(get_heuristics_config(layer.humming_config, shape_m=len(x)))
        for setting in tuning, tuning | {"use_pdl": True}:
            weights = layer.weight.data, layer.weight_scale.data
            yield Variant(weights, partial(run, layer, setting))


def marlin(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    """vLLM's build of it."""
    importlib.import_module("vllm._custom_ops")
    n, k = weight.shape
    sizes = {"size_m": len(x), "size_n": n, "size_k": k}
    repack = _by_name(
        torch.ops._C.gptq_marlin_repack,
        **sizes,
        perm=x.new_empty(0, dtype=torch.int32),
        num_bits=4,
        is_a_8bit=False,
    )
    words = repack(b_q_weight=weight.codes.view(torch.int32).T.contiguous())
    scales = weight.scales.T.reshape(-1, 2, 2, 2, 8).permute(0, 4, 1, 3, 2).reshape(k // 32, n)
    locks = words.new_zeros(torch.cuda.get_device_properties(x.device).multi_processor_count)
    gemm = _by_name(
        torch.ops._C.marlin_gemm,
        **sizes,
        a=x,
        workspace=locks,
        b_type_id=_VLLM_E2M1_TYPE_ID,
        is_k_full=True,
        use_atomic_add=False,
        use_fp32_reduce=True,
        is_zp_float=False,
    )
    yield Variant(
        (words, scales.contiguous()),
        lambda w: gemm(b_q_weight=w[0], b_scales=w[1].view(torch.float8_e8m0fnu)),
    )


def triton_kernels(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    """With scales laid out for 4 or for 8 warps."""
    from triton_kernels import matmul_ogs, tensor
    from triton_kernels.tensor_details import layout

    def holding(template: Any, data: Tensor) -> Any:
        wrapped = copy.copy(template)
        wrapped.storage = tensor.Storage(data, template.storage.layout)
        return wrapped

    def run(scales: Any, weights: tuple[Tensor, ...]) -> Tensor:
        precision = matmul_ogs.PrecisionConfig(weight_scale=holding(scales, weights[1]))
        w = holding(codes, weights[0])
        y: Tensor = matmul_ogs.matmul_ogs(x, w, None, precision_config=precision)
        return y

    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    codes = tensor.wrap_torch_tensor(weight.codes[None].mT, tensor.FP4)
    codes = tensor.convert_layout(codes, kind, **options)
    for warps in 4, 8:
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
        scales = tensor.wrap_torch_tensor(weight.scales[None].mT)
        scales = tensor.convert_layout(scales, kind, **options)
        yield Variant((codes.storage.data, scales.storage.data), partial(run, scales))


def _by_name(op: Any, **known: Any) -> Any:
    """`op` with these arguments bound and its others None: vLLM's releases differ in them."""
    return partial(op, **{a.name: known.get(a.name) for a in op.default._schema.arguments})


ADAPTERS: dict[str, dict[str, Adapter]] = {
    "bf16": {"humming": humming, "marlin": marlin, "triton_kernels": triton_kernels},
    "mxfp8": {"humming": partial(humming, input_format={"dtype": "float8e4m3"})},
}
