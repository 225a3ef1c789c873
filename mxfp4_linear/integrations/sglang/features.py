"""SGLang's features that would move, copy or read our weights as if they were its own."""

from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel

from mxfp4_linear.integrations.serving import NAME

# Other formats hold one device's layout, skip the model's loader, or reuse their tensors' memory.
_LOAD_FORMATS = ("auto", "safetensors", "mistral", "pt", "npcache", "dummy")
# Model code acts differently for the others. SGLang picks Marlin itself for gpt-oss on Hopper.
_MOE_RUNNERS = ("auto", "triton", "aiter", "marlin")


def require_supported(load_format: str) -> None:
    offload, kernel, parallel = get_exec().offload, get_exec().kernel, get_parallel()
    widths = ("dwdp_size", "dense_dwdp_size", "shared_experts_dwdp_size")
    asked = {
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        "--weight-cache-mode": get_model().weight_cache_mode != "off",
        "--cpu-offload-gb": offload.cpu_offload_gb > 0,
        "--offload-group-size": offload.offload_group_size > 0,
        "--enable-amd-monokernel": kernel.enable_amd_monokernel,
        "--enable-nvidia-megakernel": kernel.enable_nvidia_megakernel,
        "--enable-layernorm-sp": parallel.enable_layernorm_sp,
        "--enable-cp-decode-attn-tp": parallel.enable_cp_decode_attn_tp,
        **{f"--{name.replace('_', '-')}": (getattr(parallel, name) or 1) > 1 for name in widths},
    }
    if flag := next((flag for flag, is_asked in asked.items() if is_asked), None):
        raise ValueError(f"--quantization {NAME} cannot be used with {flag}: drop one of them")


def asked_of_experts() -> dict[str, bool]:
    """The same, for the features that only concern routed experts."""
    moe, overlap, lora = get_exec().moe, get_exec().overlap, get_lora()
    return {
        "--enable-lora": bool(lora.enable_lora or lora.lora_paths),
        f"--moe-runner-backend {moe.moe_runner_backend}": moe.moe_runner_backend
        not in _MOE_RUNNERS,
        f"--moe-a2a-backend {moe.moe_a2a_backend}": moe.moe_a2a_backend != "none",
        "--enable-eplb": moe.enable_eplb,
        "--ep-num-redundant-experts": moe.ep_num_redundant_experts > 0,
        "--init-expert-location": moe.init_expert_location != "trivial",
        "--elastic-ep-backend": moe.elastic_ep_backend is not None,
        "--enable-paged-experts": moe.enable_paged_experts,
        "--kt-weight-path": moe.kt_weight_path is not None,
        "--enable-single-batch-overlap": overlap.enable_single_batch_overlap,
    }
