"""Roles told from names alone: the last resort, for layers that no model can be asked about."""

import re
from collections.abc import Iterator, Mapping

from weight_tools.checkpoint.reader import Checkpoint, Weight
from weight_tools.model.entries import EXPERT_PARTS, Entry, ExpertTensor, Role
from weight_tools.model.ledger import Ledger
from weight_tools.model.map import ModelMap, is_bulky

_ROLES = {
    Role.TOWER: re.compile(
        r"(^|\.)(vision\w*|visual|vit|image_\w+|audio\w*|speech_encoder|embed_vision|embed_audio"
        r"|multi_?modal\w*|\w*projector|modality_projection|connector|merger|aligner|qformer"
        r"|resampler|sam_model)(\.|$)"
    ),
    Role.HEAD: re.compile(r"(^|\.)(lm_head|embed_out|shared_head|score|classifier)(\.|$)|^output$"),
    Role.EMBEDDING: re.compile(r"(^|\.)(\w*embed\w*|wte|wpe|shared|\w*attention_bias)(\.\d+)?$"),
    Role.ROUTER: re.compile(r"(^|\.)(gate|shared_expert_gate|gate\.wg)$|(^|\.)router(\.|$)"),
    # A speculative layer's input, and whatever has no block's number in its name.
    Role.OUTSIDE: re.compile(
        r"(^|\.)(eh_proj|mtp_linear_proj|mtp\w*\.\d+\.input_proj)(\.\d+)?$|^(?!.*(^|\.)\d+\.)"
    ),
}
_LINEAR = re.compile(
    r"(^|\.)(\w*proj\w*|\w*linear\w*|dense\w*|\w*fc\w*|lin\d|w\d+|w[qkvoi](_\w+)?|wkv\w*|Wqkv"
    r"|[qkvo]|qkv|\w+_lin|[cq]_attn|query|key|value|query_key_value|receptance)$"
)
_EXPERTS = re.compile(r"(?P<stack>.*\bexperts)(\.(?P<number>\d+))?\.(?P<part>\w+)(\.weight)?")
GRANITE_STACK = re.compile(r"(.*\.block_sparse_moe)\.(input|output)_linear\.weight")
# GPT-2's Conv1D layers, and so its descendants', store [K, N].
_CONV1D_LAYERS = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


def guess_map(checkpoint: Checkpoint, why: str) -> ModelMap:
    ledger = Ledger(checkpoint, {})
    if checkpoint.is_quantized:  # or such names may be the model's own
        ledger.enter_quantizers_tensors()
    entries, others = guess_entries(checkpoint, dict(ledger.left_over))
    ledger.use(*ledger.left_over)
    return ModelMap(checkpoint, ledger, entries, others, why_guessed=why)


def role_of(name: str) -> Role:
    """The role of a layer that is known to be linear."""
    return next((role for role, pattern in _ROLES.items() if pattern.search(name)), Role.BLOCK)


def guess_entries(
    checkpoint: Checkpoint, weights: Mapping[str, Weight]
) -> tuple[dict[str, Entry], dict[str, Role]]:
    """A `ModelMap`'s `entries` and `others` for `weights`."""
    has_conv1d = _has_conv1d(weights)
    entries: dict[str, Entry] = {}
    others: dict[str, Role] = {}
    for key, weight in weights.items():
        if found := list(_entries(checkpoint, weight, has_conv1d)):
            entries.update((entry.name, entry) for entry in found)
        elif is_bulky(weight):
            role = role_of(key.removesuffix(".weight"))
            others[key] = Role.UNKNOWN if role == Role.BLOCK else role
    return entries, others


def _entries(checkpoint: Checkpoint, weight: Weight, has_conv1d: bool) -> Iterator[Entry]:
    name = weight.key.removesuffix(".weight")
    role = role_of(name)
    if not weight.values.nbytes:
        return
    if experts := _as_experts(checkpoint, weight):
        yield from experts.entries(checkpoint, role)
    elif len(weight.shape) == 2 and name != weight.key:
        if role == Role.BLOCK and not (_LINEAR.search(name) or weight.storage):
            role = Role.UNKNOWN
        transposed = has_conv1d and name.endswith(_CONV1D_LAYERS)
        yield Entry(checkpoint.matrix(weight, [name], transposed), role)


def _as_experts(checkpoint: Checkpoint, weight: Weight) -> ExpertTensor | None:
    if (found := GRANITE_STACK.fullmatch(weight.key)) and len(weight.shape) == 3:
        parts = EXPERT_PARTS["gate_up_proj" if found[2] == "input" else "down_proj"]
        return ExpertTensor(weight, f"{found[1]}.experts", parts)
    found = _EXPERTS.fullmatch(weight.key)
    if not found or found["part"] not in EXPERT_PARTS:
        return None
    stack, parts = found["stack"], EXPERT_PARTS[found["part"]]
    number = None if found["number"] is None else int(found["number"])
    if len(weight.shape) != (3 if number is None else 2):
        return None
    is_plain = number is not None or weight.storage == "mxfp4"
    transposed = False if is_plain else _stack_is_transposed(checkpoint, stack)
    if transposed is None:
        return None
    name = weight.key.removesuffix(".weight")
    bias = checkpoint.weights.get(f"{name}_bias") or checkpoint.weights.get(f"{name}.bias")
    interleaved = checkpoint.setting("model_type") == "gpt_oss"
    return ExpertTensor(weight, stack, parts, None, number, bias, transposed, interleaved)


def _stack_is_transposed(checkpoint: Checkpoint, stack: str) -> bool | None:
    """Whether the experts are [E, K, N]; None when their shapes do not tell."""
    down, gate_up = (
        checkpoint.weights.get(key) or checkpoint.weights.get(f"{key}.weight")
        for key in (f"{stack}.down_proj", f"{stack}.gate_up_proj")
    )
    if down is None or len(down.shape) != 3:
        return None
    count, a, b = down.shape
    if gate_up is not None:
        plain, transposed = (count, 2 * b, a), (count, b, 2 * a)
        return gate_up.shape == transposed if gate_up.shape in (plain, transposed) else None
    hidden = checkpoint.setting("hidden_size")
    return hidden == b if a != b and hidden in (a, b) else None


def _has_conv1d(weights: Mapping[str, Weight]) -> bool:
    """Known by a bias that is as long as a stored row."""
    for key, weight in weights.items():
        layer = key.removesuffix(".weight")
        bias = weights.get(f"{layer}.bias") if layer.endswith(_CONV1D_LAYERS) else None
        if bias and bias.shape == weight.shape[1:] != weight.shape[:1]:
            return True
    return False
