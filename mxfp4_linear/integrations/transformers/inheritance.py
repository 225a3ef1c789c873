"""What a model's source holds that transformers does not load, so that saving can pass it on.

That is speculative layers, the KV cache's scales, and an embedding model's pooling folders.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from mxfp4_linear.integrations.transformers import mapping
from mxfp4_linear.notices import logger
from weight_tools.checkpoint.files import CONFIG, module_files
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.scheme import Contents, LayerScheme
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.checkpoint.writer import OutputLayer
from weight_tools.convert.layers import carried_layer
from weight_tools.model.entries import Entry
from weight_tools.model.map import ModelMap

_ATTRIBUTE = "_mxfp4_inheritance"


@dataclass
class Inheritance:
    """The tensors stay in the source's files until they are saved."""

    folder: Path = field(default_factory=Path)
    files: list[Path] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    tensors: dict[str, StoredTensor | LazyTensor] = field(default_factory=dict)
    kv_cache: dict[str, Any] | None = None
    has_speculative: bool = False

    @classmethod
    def from_map(cls, source: ModelMap) -> "Inheritance":
        checkpoint, carried = source.checkpoint, source.ledger.carried
        entries = {name: e for name, e in source.entries.items() if source.is_carried(e)}
        plain = {key: checkpoint.tensors[key] for key in carried if key in checkpoint.tensors}
        cut = {part.name for e in entries.values() if e.matrix.scheme for part in e.matrix.parts}
        tensors = {key: t for key, t in plain.items() if key not in cut} | source.cache_scales()
        folder, is_speculative = checkpoint.files.folder, mapping.SPECULATIVE in carried.values()
        kv_cache = checkpoint.scheme.kv_cache
        return cls(folder, module_files(folder), entries, {**tensors}, kv_cache, is_speculative)

    @classmethod
    def of(cls, model: Any) -> "Inheritance":
        return vars(model).get(_ATTRIBUTE) or cls._from_origin(model)

    @classmethod
    def _from_origin(cls, model: Any) -> "Inheritance":
        """For a model that transformers loaded: from its folder, or from the Hub's cache."""
        name = model.name_or_path
        config: Any = Path(name, CONFIG)
        if name and not config.is_file():
            revision = getattr(model.config, "_commit_hash", None)
            try:
                config = try_to_load_from_cache(name, CONFIG, revision=revision)
            except ValueError:  # no name on the Hub, so a folder that is gone
                config = None
        if not name:
            return cls()
        if not isinstance(config, str | Path):
            logger.warning("only the model is saved, since its source %s is gone", name)
            return cls()
        folder = Path(config).parent
        try:
            return cls.from_map(mapping.map_checkpoint(Checkpoint.open(folder)))
        except (OSError, ValueError) as error:
            logger.warning("no tensors but the model's own are saved from %s: %s", name, error)
            return cls(folder, module_files(folder))

    def attach(self, model: Any) -> None:
        vars(model)[_ATTRIBUTE] = self

    @property
    def layers(self) -> dict[str, OutputLayer]:
        matrices = [entry.matrix for entry in self.entries.values() if entry.matrix.is_mxfp4]
        return {matrix.name: carried_layer(matrix, "auto", None) for matrix in matrices}

    @property
    def rest(self) -> dict[str, StoredTensor | LazyTensor]:
        fp8 = [e.matrix for e in self.entries.values() if e.matrix.scheme and not e.matrix.is_mxfp4]
        return self.tensors | {f"{matrix.name}.weight": matrix.unquantized() for matrix in fp8}

    def contents(self, layout: ModelMap, schemes: Mapping[str, LayerScheme]) -> Contents:
        whole = replace(layout, entries=self.entries | layout.entries)
        return replace(whole.contents(schemes), kv_cache=self.kv_cache)

    def settle(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config`, declaring no speculative layers unless they are there."""
        text = config.get("text_config") or {}
        for part in config, text if isinstance(text, dict) else vars(text):
            for key in mapping.SPECULATIVE_COUNTS:
                if part.get(key) and not self.has_speculative:
                    logger.warning("%s is saved as 0: the model has no speculative layers", key)
                    part[key] = 0
        return config
