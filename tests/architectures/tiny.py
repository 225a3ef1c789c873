"""Any of transformers' architectures at a tiny size, with weights that MXFP4 holds exactly."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
OTHERS = {
    "BertForSequenceClassification": "bert",
    "RobertaModel": "roberta",
    "DistilBertModel": "distilbert",
    "ModernBertModel": "modernbert",
    "AlbertModel": "albert",
    "DebertaV2Model": "deberta-v2",
    "NomicBertModel": "nomic_bert",
    "T5ForConditionalGeneration": "t5",
    "BartForConditionalGeneration": "bart",
    "LlavaForConditionalGeneration": "llava",
    "Mistral3ForConditionalGeneration": "mistral3",
    "Qwen2VLForConditionalGeneration": "qwen2_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe",
    "Idefics3ForConditionalGeneration": "idefics3",
    "PaliGemmaForConditionalGeneration": "paligemma",
}
TOKENS = torch.arange(5, 125, 10)[None]

_SIZES = {
    128: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim attention_hidden_size lru_width hidden_size_global input_embedding_size "
    "output_embedding_size max_position_embeddings n_positions max_seq_len",
    256: "intermediate_size ffn_dim n_inner d_ff d_inner dff hidden_dim ffn_hidden_size "
    "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size mamba_d_ssm "
    "vocab_size vocab_size_per_layer_input "
    "feed_forward_size mlp_dim unpadded_vocab_size",
    64: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank",
    32: "head_dim d_kv d_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "global_head_dim attention_head_dim mamba_d_head mamba_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim hidden_size_per_layer_input time_step_rank "
    "shape_vocab_size pronunciation_vocab_size shape_embed_dim pronunciation_embed_dim "
    "router_hidden_size mamba_dt_rank rotary_dim swa_head_dim attention_head_size",
    16: "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads "
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_blocks "
    "num_decoder_layers num_encoder_layers num_encoder_attention_heads num_decoder_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# What the table above cannot say.
_SPECIAL = {
    "AlbertModel": {"num_hidden_groups": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen2_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 256,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def model_class(name):
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return getattr(transformers, names.get(name, name), None)


def tiny_config(name, **settings):
    config_class = model_class(name).config_class
    return config_class(**_settings(config_class) | _SPECIAL.get(name, {}) | settings)


def _settings(config_class):
    default = config_class()
    known = inspect.signature(config_class.__init__).parameters
    settings = {key: _SIZE_OF[key] for key in known if key in _SIZE_OF}
    for key in config_class.sub_configs:
        if (part := getattr(default, key, None)) is not None:
            settings[key] = _settings(type(part)) | _SPECIAL.get(part.model_type, {})
            settings[key] |= {"model_type": part.model_type} if part.model_type else {}
    return settings


def tiny_model(name, **settings):
    config = tiny_config(name, **settings)
    with torch.device("meta"):
        size = sum(p.numel() for p in model_class(name)._from_config(config).parameters())
    if size > 3e7:
        raise ValueError(f"it has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class(name)._from_config(config, dtype=torch.float32)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # zeros would hide a bias that is lost or misplaced
            parameter.data.normal_(std=0.05)
        elif parameter.dim() > 1:
            # Any 32 of these values, in any direction, lie on one block's grid.
            steps = torch.randint(-4, 5, parameter.shape)
            parameter.data.copy_(steps / 64)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0  # some models do so whenever they load
    return model.eval().requires_grad_(False)


@torch.no_grad()
def outputs(model):
    inputs = {"input_ids": TOKENS, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    return model(**inputs)[0].float()
