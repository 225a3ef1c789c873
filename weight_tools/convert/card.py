"""The model card of a converted checkpoint: what it is and what loads it, then the source's own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weight_tools.auto import BY_BITS
from weight_tools.checkpoint.files import MAX_CONFIG_BYTES, require_at_most
from weight_tools.checkpoint.scheme import Contents

CARD = "README.md"
_DIVIDER = "<!-- The source's own model card follows. -->"
# The rest, such as scores, libraries and file formats, was said of other weights.
_STILL_TRUE = ("license", "language", "pipeline_tag", "datasets", "extra_gated")
_BITS = {name: bits.upper() for bits, name in BY_BITS.items()}

_TEXT = """# An MXFP4 model

This is {source} with its linear layers and experts in 4 bits, as {bits}. It was converted by
mxfp4-linear. Its licence is the source's.

With `MODEL` set to this model's name or folder:

```sh
vllm serve "$MODEL" --quantization mxfp4_linear
mxfp4 generate "$MODEL" --prompt "What is the capital of France?"
```

| Tool | Loads it |
|---|---|
| vLLM, SGLang and transformers, with mxfp4-linear | Yes. In Python, `mxfp4_linear.load_model` |
| transformers without it | {transformers} |
| vLLM without it | {vllm} |

## Recipe

```json
{recipe}
```

{divider}
"""


def model_card(
    folder: Path, record: Mapping[str, Any], contents: Contents, stock: tuple[str, str]
) -> bytes:
    """For the source in `folder`. `stock` says whether plain transformers and vLLM load it."""
    from huggingface_hub import ModelCard, ModelCardData  # slow to import

    metadata, text = _source_card(folder / CARD)
    kept = {key: value for key, value in metadata.items() if str(key).startswith(_STILL_TRUE)}
    if base := record["source"]["name"]:
        kept |= {"base_model": base, "base_model_relation": "quantized"}
    head = _TEXT.format(
        source=f"`{base}`" if base else "a local model",
        bits=" and ".join(sorted({_BITS[s.activations] for s in contents.layers.values()})),
        transformers=stock[0],
        vllm=stock[1],
        # JSON has no line that could close the fence, whatever a user's pattern holds.
        recipe=json.dumps(record, indent=2),
        divider=_DIVIDER,
    )
    card = ModelCard(f"---\n{ModelCardData(tags=['mxfp4', 'mxfp4-linear'], **kept)}\n---\n\n{head}")
    return f"{card}{text.rpartition(_DIVIDER)[2]}".encode(errors="surrogateescape")


def _source_card(path: Path) -> tuple[dict[Any, Any], str]:
    """Its metadata and its text. Metadata that cannot be read stays in the text."""
    import yaml
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    if not path.is_file():
        return {}, ""
    require_at_most(path, MAX_CONFIG_BYTES)
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "surrogateescape")
    block = REGEX_YAML_BLOCK.match(text)
    try:
        metadata = yaml.safe_load(block[2]) if block else None
    except (yaml.YAMLError, ValueError, RecursionError):
        metadata = None
    return (metadata, text[block.end() :]) if block and isinstance(metadata, dict) else ({}, text)
