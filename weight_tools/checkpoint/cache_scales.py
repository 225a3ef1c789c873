"""The static scales of an FP8 KV cache, which each tool stores under names of its own."""

import re

_SPELLINGS = (
    re.compile(r"(?P<attention>.+)\.(?P<of>[qkv])_proj\.output_scale"),
    re.compile(r"(?P<attention>.+)\.\w+_proj\.(?P<of>[qkv])_scale"),
    re.compile(r"(?P<attention>.+)\.(?P<of>[qkv]|kv)_scale"),
    re.compile(r"(?P<attention>.+\.self_attn)\.(?P<of>q|[kv](?=_cache))(_cache)?\.scale"),
)


def standard_names(key: str) -> list[str]:
    """What vLLM reads the tensor `key` as, in every format; nothing if it is no cache scale."""
    for spelling in _SPELLINGS if key.endswith("scale") else ():
        if found := spelling.fullmatch(key):
            return [f"{found['attention']}.{letter}_scale" for letter in found["of"]]
    return []
