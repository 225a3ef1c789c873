"""Builds a checkpoint's model without the weights of its linear layers.

transformers does the loading that depends on the architecture: renaming, tying, buffers. It is
handed zeros that take no memory in place of the layers that the caller fills in afterwards.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from mxfp4_linear.integrations.transformers import architecture, experts, modules
from weight_tools.checkpoint import names
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.reader import Checkpoint

_REARRANGED = "transformers rearranges it while loading"


class Skeleton:
    """`paths` gives the module for each of the checkpoint's matrices that can be exchanged.

    `obstacles` says why not for the others that the model uses.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        self._config = architecture.read_config(checkpoint)
        self._meta = architecture.empty_model(self._config, dtype)
        self._conversions = get_model_conversion_mapping(self._meta)
        self._modules = dict(self._meta.named_modules())
        self._stacks = {p: m for p, m in self._modules.items() if experts.is_stacked(m)}
        for path, stacked in self._stacks.items():
            self._modules |= dict(experts.Experts(stacked).named_modules(prefix=path))
        self._found: set[str | None] = set()
        self.paths: dict[str, str] = {}
        self.obstacles: dict[str, str] = {}
        for matrix in checkpoint.matrices.values():
            self._place(matrix)

    def require_layers(self) -> None:
        """Refuse a checkpoint that lacks the weight of one of the model's linear layers."""
        if _REARRANGED in self.obstacles.values():
            return  # which layers those matrices become is known only by loading them
        for path, module in self._modules.items():
            expected = modules.linear_weight(module) is not None and not names.reason_to_keep(path)
            if expected and path not in self._found:
                raise ValueError(f"the checkpoint lacks the weight of {path}: download it again")

    def build(self, hollow: Collection[str]) -> tuple[nn.Module, list[str]]:
        """The model on the CPU, and the matrices whose weights are still to be filled in.

        Those are `hollow`, the experts stacked with them, and all that are stored quantized.
        """
        matrices = self.checkpoint.matrices
        wanted = {name for name in self.paths if name in hollow or matrices[name].scheme}
        stacks = {self._stack_of(self.paths[name]) for name in wanted} - {None}
        empty = [
            n for n, path in self.paths.items() if n in wanted or self._stack_of(path) in stacks
        ]
        state = {name: lazy.read() for name, lazy in self.checkpoint.remainder(empty).items()}
        biases = {}
        for name in empty:
            path = self.paths[name]
            if self._stack_of(path):
                biases[path] = state.pop(f"{name}.bias", None)
            else:
                state[f"{path}.weight"] = modules.hollow_tensor(
                    self._modules[path].get_parameter("weight")
                )
        for stack in filter(None, stacks):
            parameters = self._stacks[stack].named_parameters(prefix=stack)
            state |= {key: modules.hollow_tensor(value) for key, value in parameters}
        model = self._from_state(state)
        for stack in filter(None, stacks):
            apart = experts.Experts(model.get_submodule(stack))
            modules.replace_module(model, stack, apart)
            for path, layer in apart.named_modules(prefix=stack):
                if isinstance(layer, nn.Linear):
                    self._give_bias(path, layer, biases)
        return model, empty

    def _give_bias(self, path: str, layer: nn.Linear, biases: dict[str, Tensor | None]) -> None:
        bias = biases.get(path)
        if path not in biases or (bias is None) != (layer.bias is None):
            raise ValueError(
                f"the checkpoint lacks the weight or bias of {path}: download it again"
            )
        if bias is not None:
            layer.bias = nn.Parameter(bias.to(self.dtype), requires_grad=False)

    def _from_state(self, state: dict[str, Tensor]) -> nn.Module:
        folder = self.checkpoint.files.folder
        with _without_progress_bars():
            model, outcome = type(self._meta).from_pretrained(
                None, config=self._config, state_dict=state, dtype=self.dtype,
                output_loading_info=True, ignore_mismatched_sizes=True,
            )  # fmt: skip
        if missing := sorted(outcome["missing_keys"]):
            raise ValueError(
                f"the checkpoint lacks {missing[0]} ({len(missing)} tensors in all), which "
                f"{type(model).__name__} needs: download it again"
            )
        for name, stored, expected in sorted(outcome["mismatched_keys"]):
            raise _misfit(name, stored, expected)
        if model.can_generate() and (path := folder / "generation_config.json").exists():
            model.generation_config = architecture.read_generation_config(path)
        model.name_or_path = model.config.name_or_path = str(folder)
        return model

    def _stack_of(self, path: str) -> str | None:
        expert = names.EXPERT.match(path)
        return expert["experts"] if expert and expert["experts"] in self._stacks else None

    def _place(self, matrix: Matrix) -> None:
        key, rearranged = f"{matrix.name}.weight", False
        for conversion in self._conversions:
            renamed, matched = conversion.rename_source_key(key)
            if isinstance(conversion, WeightConverter):
                rearranged |= matched is not None
            else:
                key = renamed
        path = self._find(key.removesuffix(".weight")) or self._find(matrix.name)
        self._found.add(path)
        weight = modules.linear_weight(self._modules[path]) if path else None
        is_expert = path is not None and self._stack_of(path) is not None
        if (rearranged and not is_expert) or (path is None and matrix.stack):
            self.obstacles[matrix.name] = _REARRANGED
        elif path is None:
            return  # such as the layers for speculative decoding, which transformers does not run
        elif weight is None:
            table = self._modules[path]
            if isinstance(table, nn.Embedding) and table.weight.shape != (matrix.n, matrix.k):
                raise _misfit(matrix.name, (matrix.n, matrix.k), table.weight.shape)
            self.obstacles[matrix.name] = f"it is a {type(self._modules[path]).__name__}"
        elif not is_expert and modules.weight_is_read(self._meta, path):
            self.obstacles[matrix.name] = "the model reads its weight directly"
        elif weight.shape != (matrix.n, matrix.k):
            raise _misfit(matrix.name, (matrix.n, matrix.k), weight.shape)
        else:
            self.paths[matrix.name] = path

    def _find(self, name: str) -> str | None:
        prefix = f"{self._meta.base_model_prefix}."
        parent, _, leaf = name.rpartition(".")
        spellings = name, f"{parent}.{experts.NUMBERED_PARTS.get(leaf, leaf)}"
        tries = (p for s in spellings for p in (s, prefix + s, s.removeprefix(prefix)))
        return next((path for path in tries if path in self._modules), None)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """transformers' bar would finish at once, before any real weight has been read."""
    were_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            transformers.logging.enable_progress_bar()


def _misfit(name: str, stored: Collection[int], expected: Collection[int]) -> ValueError:
    return ValueError(
        f"{name} is {list(stored)} in the checkpoint, but config.json makes it {list(expected)}: "
        "the two belong to different models"
    )
