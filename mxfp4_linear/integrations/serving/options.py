"""The operator's options: '{"mxfp4_linear": {...}}', in an argument of the server's."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.server import VLLM, Server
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
    experts: Literal["ours", "vllm", "sglang"] = "ours"
    table: str | None = None
    fuse: bool = True
    disable: tuple[str, ...] = ()

    @field_validator("activations", mode="before")
    @classmethod
    def _by_any_name(cls, value: Any) -> Any:
        return auto.BY_BITS.get(value.lower(), value) if isinstance(value, str) else value

    @field_validator("ignore", "disable", mode="before")
    @classmethod
    def _one_pattern_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


def read_options(argument: Any, server: Server = VLLM) -> Options:
    sections, flag = argument if isinstance(argument, dict) else {}, server.options_flag
    for key in sections.keys() - {NAME, COMPILE_KEY}:
        if key.lower().startswith("mxfp4") or difflib.get_close_matches(key, [NAME], cutoff=0.85):
            raise ValueError(f"{flag} has the key {key!r}: did you mean {NAME!r}?")
        if NAME not in sections and key in Options.model_fields:
            raise ValueError(f'{flag}: write {{"{NAME}": {{"{key}": ...}}}}')
    try:
        options = Options.model_validate(sections.get(NAME, {}))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join([NAME, *map(str, first["loc"])])
        if first["type"] == "extra_forbidden":
            nearest = _nearest(str(first["loc"][0]), Options.model_fields)
            cause = f"did you mean {nearest!r}? The options are {', '.join(Options.model_fields)}"
            raise ValueError(f"{flag} has no option {place}: {cause}") from None
        cause = f"{first['msg']}, not {first['input']!r}"
        raise ValueError(f"{flag} has a bad {place}: {cause}") from None
    if options.experts not in ("ours", own := server.name.lower()):
        raise ValueError(f"{flag} has a bad {NAME}.experts: in {server.name}, 'ours' or {own!r}")
    if "fuse" in options.model_fields_set and server != VLLM:
        raise ValueError(f"{flag}: {NAME}.fuse is for a pass of vLLM's compiler: drop it")
    return options


def _nearest(name: str, names: Iterable[str]) -> str:
    return difflib.get_close_matches(name.lower(), list(names), n=1, cutoff=0)[0]
