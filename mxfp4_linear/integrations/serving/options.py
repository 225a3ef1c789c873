"""The operator's options: --additional-config '{"mxfp4_linear": {...}}'."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from mxfp4_linear.integrations.serving import NAME
from weight_tools import auto
from weight_tools.codec import Activations, Rule

# Where we tell vLLM's compile cache what the layers resolved to.
COMPILE_KEY = f"{NAME}_compile_key"


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    activations: Literal["auto", Activations] = "auto"
    rule: Rule = "even"
    transform: Literal["auto", "none", "hadamard", "wush"] = "auto"
    ignore: tuple[str, ...] = ()
    experts: Literal["ours", "vllm"] = "ours"
    table: str | None = None
    fuse: bool = True

    @field_validator("activations", mode="before")
    @classmethod
    def _by_any_name(cls, value: Any) -> Any:
        return auto.BY_BITS.get(value.lower(), value) if isinstance(value, str) else value

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_pattern_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


def read_options(additional_config: Any) -> Options:
    sections = additional_config if isinstance(additional_config, dict) else {}
    for key in sections.keys() - {NAME, COMPILE_KEY}:
        if key.lower().startswith("mxfp4") or difflib.get_close_matches(key, [NAME], cutoff=0.85):
            raise ValueError(f"--additional-config has the key {key!r}: did you mean {NAME!r}?")
        if NAME not in sections and key in Options.model_fields:
            raise ValueError(f'--additional-config: write {{"{NAME}": {{"{key}": ...}}}}')
    try:
        return Options.model_validate(sections.get(NAME, {}))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join([NAME, *map(str, first["loc"])])
        if first["type"] == "extra_forbidden":
            nearest = _nearest(str(first["loc"][0]), Options.model_fields)
            cause = f"did you mean {nearest!r}? The options are {', '.join(Options.model_fields)}"
            raise ValueError(f"--additional-config has no option {place}: {cause}") from None
        cause = f"{first['msg']}, not {first['input']!r}"
        raise ValueError(f"--additional-config has a bad {place}: {cause}") from None


def _nearest(name: str, names: Iterable[str]) -> str:
    return difflib.get_close_matches(name.lower(), list(names), n=1, cutoff=0)[0]
