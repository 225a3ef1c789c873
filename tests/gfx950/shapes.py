"""The linear layers of dense models, at tensor-parallel sizes 1, 2, 4 and 8."""

# (hidden size, query heads, key-value heads, intermediate size). Heads are 128 wide.
MODELS = {
    "llama-3.1-8b": (4096, 32, 8, 14336),
    "llama-3.3-70b": (8192, 64, 8, 28672),
    "llama-3.1-405b": (16384, 128, 8, 53248),
    "qwen3-8b": (4096, 32, 8, 12288),
    "qwen3-32b": (5120, 64, 8, 25600),
    "qwen2.5-72b": (8192, 64, 8, 29568),
    "gemma-3-27b": (5376, 32, 16, 21504),
    "mistral-small-24b": (5120, 32, 8, 32768),
}
# The same for models that no constant of the cost model was chosen with.
OTHER_MODELS = {
    "phi-4": (5120, 40, 10, 17920),
    "qwen2.5-7b": (3584, 28, 4, 18944),
    "qwen3-4b": (2560, 32, 8, 9728),
    "yi-34b": (7168, 56, 8, 20480),
    "command-a": (12288, 96, 8, 36864),
    "nemotron-4-340b": (18432, 144, 12, 73728),
}


def layers_of(hidden, queries, keys, intermediate, ranks):
    """(N, K) of qkv, o, gate_up and down."""
    return [
        (128 * (queries + 2 * keys) // ranks, hidden),
        (hidden, 128 * queries // ranks),
        (2 * intermediate // ranks, hidden),
        (hidden, intermediate // ranks),
    ]


LAYERS, OTHER_LAYERS = (
    [
        shape
        for sizes in models.values()
        for ranks in (1, 2, 4, 8)
        for shape in layers_of(*sizes, ranks)
    ]
    for models in (MODELS, OTHER_MODELS)
)
