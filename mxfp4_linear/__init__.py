"""A fast MXFP4 linear layer. Names load on first use, so that importing costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxfp4_linear.experts import MXFP4Experts as MXFP4Experts
    from mxfp4_linear.integrations.transformers import MXFP4LinearConfig as MXFP4LinearConfig
    from mxfp4_linear.integrations.transformers import load_model as load_model
    from mxfp4_linear.integrations.transformers import quantize_model as quantize_model
    from mxfp4_linear.integrations.transformers import save_model as save_model
    from mxfp4_linear.linear import MXFP4Linear as MXFP4Linear
    from mxfp4_linear.ops.linear import disable as disable
    from mxfp4_linear.ops.linear import use_table as use_table
    from mxfp4_linear.ops.transform import block_transform as block_transform
    from mxfp4_linear.planning import plan as plan

_HOMES = {
    "MXFP4Experts": "experts",
    "MXFP4Linear": "linear",
    "MXFP4LinearConfig": "integrations.transformers",
    "block_transform": "ops.transform",
    "disable": "ops.linear",
    "load_model": "integrations.transformers",
    "plan": "planning",
    "quantize_model": "integrations.transformers",
    "save_model": "integrations.transformers",
    "use_table": "ops.linear",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
