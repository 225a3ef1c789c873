"""The linear layers of eight dense models, at tensor-parallel sizes 1, 2, 4 and 8."""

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
# (N, K) of qkv, o, gate_up and down.
LAYERS = [
    shape
    for hidden, queries, keys, intermediate in MODELS.values()
    for ranks in (1, 2, 4, 8)
    for shape in (
        (128 * (queries + 2 * keys) // ranks, hidden),
        (hidden, 128 * queries // ranks),
        (2 * intermediate // ranks, hidden),
        (hidden, intermediate // ranks),
    )
]
