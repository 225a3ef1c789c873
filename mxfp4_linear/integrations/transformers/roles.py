"""What each module is to a transformers model, from where it stands in it."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.experts import Stack
from weight_tools.model.entries import Role, Split


class Roles:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._paths = {id(module): path for path, module in reversed(self.modules.items())}
        found = {path: Stack.of(module) for path, module in self.modules.items()}
        self.stacks = {path: stack for path, stack in found.items() if stack is not None}
        self._trunks = [self._paths[id(trunk)] for trunk in _trunks(model)]
        self.blocks = [path for trunk in self._trunks for path in self._lists_of_blocks(trunk)]
        self._routers = set(self._find_routers())
        self._adapters = {
            f"{path}.{name}"
            for path, module in self.modules.items()
            for name in getattr(module, "adapter_layer_names", ())
        }
        self.plan = {**(model._tp_plan or {}), **(getattr(model, "tp_plan", None) or {})}
        self._head = model.get_output_embeddings()

    def of(self, path: str) -> Role:
        """The role of the module at `path`, or of the tensors that it holds."""
        module, lineage = self.modules[path], set(_lineage(path))
        if not lineage.isdisjoint(self._routers):
            return Role.ROUTER
        if self._is_in_tower(path):
            return Role.TOWER
        if isinstance(module, nn.Embedding):
            return Role.EMBEDDING
        if lineage.isdisjoint(self.blocks) or not lineage.isdisjoint(self._adapters):
            is_on_top = "." not in path and "" not in self._trunks
            return Role.HEAD if module is self._head or is_on_top else Role.OUTSIDE
        is_known = path in self.stacks or modules.linear_weight(module) is not None
        return Role.BLOCK if is_known else Role.UNKNOWN

    def split(self, path: str) -> Split:
        """How a linear layer is divided: by the model's own plan, else by where it stands."""
        style = str(self.plan.get(re.sub(r"\d+(?=\.)", "*", path)))
        if style in ("colwise", "packed_colwise", "rowwise"):  # others gather what they divide
            return "input" if style == "rowwise" else "output"
        # The last of a module's layers that has the model's width writes to the residual stream.
        width = getattr(self._owner(path).config.get_text_config(), "hidden_size", None)
        parent = self.modules[path.rpartition(".")[0]]
        weights = {child: modules.linear_weight(child) for child in parent.children()}
        writers = [child for child, w in weights.items() if w is not None and len(w) == width]
        return "input" if writers[-1:] == [self.modules[path]] else "output"

    def _lists_of_blocks(self, trunk: str) -> list[str]:
        """The outermost lists of modules that hold linear layers, less those of inner towers."""
        lists: list[str] = []
        for path, module in self.modules[trunk].named_modules(prefix=trunk):
            is_outermost = not any(path.startswith(f"{outer}.") for outer in lists)
            if is_outermost and isinstance(module, nn.ModuleList) and _holds_blocks(module):
                lists.append(path)
        config = self._owner(trunk).config
        return [path for path in lists if self._owner(path).config is config] or lists

    def _owner(self, path: str) -> Any:
        """The innermost whole model that holds `path`."""
        outer = (self.modules[each] for each in _lineage(path))
        return next(module for module in outer if isinstance(module, PreTrainedModel))

    def _is_in_tower(self, path: str) -> bool:
        owner = self._owner(path)
        if any(owner is self.modules[p] for blocks in self.blocks for p in _lineage(blocks)):
            # Between a multimodal model's towers and its language model stand projectors.
            is_composite = owner.config.get_text_config() is not owner.config
            is_apart = set(_lineage(path)).isdisjoint(self._trunks)
            return is_composite and is_apart and self.modules[path] is not self._head
        return bool(self.blocks)

    def _find_routers(self) -> Iterator[str]:
        """The modules beside experts that end in a score for each of them, or in a single gate."""
        for path, module in self.modules.items():
            parent, _, leaf = path.rpartition(".")
            if not (path in self.stacks or leaf in ("experts", "input_linear")):
                continue
            tensors = [p for p in module.parameters() if p.dim() == 3]
            count = len(tensors[0]) if tensors else len(module._modules)
            for name, sibling in self.modules[parent].named_children():
                matrices = [p for p in sibling.parameters() if p.dim() == 2]
                if sibling is module or not matrices:
                    continue
                last = matrices[-1]
                # Some routers also score experts that have no weights.
                is_narrow = len(last) == 1 or count <= len(last) <= 2 * count
                if is_narrow and (len(matrices) == 1 or len(last) != matrices[0].shape[1]):
                    yield f"{parent}.{name}"


def _trunks(model: Any) -> list[nn.Module]:
    """The parts of the model that text goes through."""
    decoder = model.get_decoder()
    if not any(isinstance(module, nn.ModuleList) for module in decoder.modules()):
        return [model.base_model]  # some heads are called "decoder"
    has_text_encoder = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    return [decoder, model.get_encoder()] if has_text_encoder else [decoder]


def _holds_blocks(members: nn.ModuleList) -> bool:
    inner = (module for member in members for module in member.modules() if module is not member)
    return any(modules.linear_weight(module) is not None for module in inner)


def _lineage(path: str) -> Iterator[str]:
    """`path`, and each module that holds it, from the inside out."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""
