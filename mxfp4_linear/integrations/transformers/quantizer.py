"""Our place in transformers' `from_pretrained` and `save_pretrained`.

A registered quantizer can neither take a checkpoint that another method wrote, nor read the files
itself. So two of transformers' functions are wrapped. Both pass any other model straight through.
"""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_linear.integrations.transformers import architecture, modules, saving
from mxfp4_linear.integrations.transformers.experts import Experts
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.modules.packed import PackedModule, refuse_adapter
from weight_tools.checkpoint.scheme import declared_dtype
from weight_tools.codec import BLOCK

NAME = "mxfp4_linear"

_prepared: ContextVar[Skeleton | None] = ContextVar("prepared", default=None)


class Request(QuantizationConfigMixin):
    """A `quantization_config` that asks for this quantizer."""

    def __init__(self) -> None:
        self.quant_method: Any = NAME

    def skeleton(self, model: Any, files: Sequence[str], prepared: Skeleton | None) -> Skeleton:
        """For `model`, still on the meta device, and the checkpoint `files`."""
        assert prepared is not None
        return prepared


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    quantization_config: Request

    def __init__(self, quantization_config: Request, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._make_skeleton: Callable[[], Skeleton] | None = None  # only while a model loads

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Adapters are. The MXFP4 weights stay frozen."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        # Put off, as this is called with the meta device and the model's dtype as defaults.
        arguments = model, options["checkpoint_files"] or (), _prepared.get()
        self._make_skeleton = functools.cache(lambda: self.quantization_config.skeleton(*arguments))

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._make_skeleton and self._make_skeleton().vacant.get(param_name):
            return 1 / 2 + 1 / BLOCK
        return param.element_size()

    def read(self, model: Any, settings: Any) -> dict[str, Tensor] | None:
        """The tensors for transformers to load. None once the model is loaded, as for adapters."""
        if self._make_skeleton is None:
            return None
        self._dtype, self._device_map = settings.dtype, settings.device_map or {"": "cpu"}
        if settings.device_mesh is not None:
            raise ValueError(f"{NAME} has no tensor parallelism in transformers: use device_map")
        if "disk" in self._device_map.values():
            raise ValueError(
                f"{NAME} cannot offload to disk: give the model more memory in max_memory, or "
                "only GPUs and 'cpu' in device_map"
            )
        return self._make_skeleton().vacate(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        assert self._make_skeleton is not None
        skeleton, self._make_skeleton = self._make_skeleton(), None
        skeleton.finish(model, self._dtype, self._device_map)
        attach(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        has_adapter = getattr(model, "_hf_peft_config_loaded", False)  # which is all that is saved
        return None if has_adapter else saving.as_checkpoint(model), {}


def attach(model: torch.nn.Module) -> None:
    """Without a quantizer, `save_pretrained` would write packed weights under a dense config."""
    for inner in model.modules():
        if isinstance(inner, PreTrainedModel) and any(modules.packed_modules(inner)):
            modules.keep_conversions(inner)
            if not isinstance(getattr(inner, "hf_quantizer", None), Quantizer):
                inner.hf_quantizer = Quantizer(Request())


def from_skeleton(
    skeleton: Skeleton, dtype: Any, request: Request | None = None, **keywords: Any
) -> Any:
    """`from_pretrained`, for a checkpoint that we have opened and mapped already."""
    layout = skeleton.layout
    folder, empty = layout.checkpoint.files.folder, layout.roles.model
    config = copy.deepcopy(empty.config)
    for key in [key for key in keywords if hasattr(config, key)]:
        setattr(config, key, keywords.pop(key))
    if empty.can_generate() and (path := folder / "generation_config.json").exists():
        keywords.setdefault("generation_config", architecture.read_generation_config(path))
    keywords |= {"config": config, "dtype": dtype, "quantization_config": request or Request()}
    token = _prepared.set(skeleton)
    try:
        with _without_progress_bars():
            return type(empty).from_pretrained(None, state_dict={}, **keywords)
    finally:
        _prepared.reset(token)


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


def _taking_any_checkpoint(choose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(choose)
    def wrapped(config: Any, request: Any, *others: Any, **named: Any) -> Any:
        method = request.get("quant_method") if isinstance(request, dict) else None
        if isinstance(request, Request) or method == NAME:
            for part in config, config.get_text_config(decoder=True):
                stored = vars(part).pop("quantization_config", None)
                if dtype := declared_dtype({"quantization_config": stored}):
                    config.dtype = dtype
        return choose(config, request, *others, **named)

    return wrapped


def _require_whole_adapter(model: Any, unexpected: Collection[str]) -> None:
    """`load_adapter` would only list what it has no place for."""
    for path, module in model.named_modules():
        if isinstance(module, Experts | PackedModule):
            refuse_adapter(module, f"{path}.", unexpected)
        is_replaced = hasattr(module, "original_module") and any(modules.packed_modules(module))
        if is_replaced and any(key.startswith(f"{path}.") for key in unexpected):
            raise ValueError(
                f"the adapter's modules_to_save replace {path}, which MXFP4 holds packed: put "
                "that module in the ignore list"
            )


def _reading_ourselves(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapped(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        quantizer = load_config.hf_quantizer
        state = quantizer.read(model, load_config) if isinstance(quantizer, Quantizer) else None
        if state is None:
            result = load(model, state_dict, checkpoint_files, load_config, *more, **named)
            _require_whole_adapter(model, result[0].unexpected_keys)
            return result
        outcome, offloaded = load(model, state, None, load_config, *more, **named)
        # The ledger has found a place for each of these, so transformers must find one too.
        if outcome.unexpected_keys:
            raise ValueError(
                f"transformers {transformers.__version__} loads {min(outcome.unexpected_keys)} of "
                f"{type(model).__name__} in a way that is not supported"
            )
        return outcome, offloaded

    return wrapped


modeling_utils.get_hf_quantizer = _taking_any_checkpoint(modeling_utils.get_hf_quantizer)
PreTrainedModel._load_pretrained_model = staticmethod(  # type: ignore[method-assign]
    _reading_ourselves(PreTrainedModel._load_pretrained_model)
)
