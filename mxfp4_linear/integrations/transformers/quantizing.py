"""Quantizes a model that is already in memory."""

from collections.abc import Iterable

from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import experts, modules
from mxfp4_linear.integrations.transformers.saving import make_saveable
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import logger
from weight_tools.checkpoint import names
from weight_tools.codec import require_finite
from weight_tools.progress import Progress, silent


def quantize_model(
    model: nn.Module,
    ignore: Iterable[str] | None = None,
    activations: str = "auto",
    *,
    rule: str = "even",
    transform: Tensor | str | None = None,
    progress: Progress = silent,
) -> nn.Module:
    """Swap the model's linear layers and experts for `MXFP4Linear`, in place. Returns `model`.

    `ignore` takes names, globs and `re:` patterns, and is ["lm_head"] by default. A weight that
    is tied to an embedding is always left, as are a transformers model's routers and towers.
    """
    if modules.linear_weight(model) is not None:
        raise ValueError("a single layer cannot be swapped in place: use MXFP4Linear.from_linear")
    patterns = names.IgnoreList(["lm_head"] if ignore is None else ignore)
    apart, paths = _survey(model, patterns)
    for complaint in patterns.complaints():
        logger.warning(complaint)
    # Stacks and layers go one at a time, so that each one's memory is free before the next.
    swapped: dict[int, MXFP4Linear] = {}
    for done, (path, identity) in enumerate(paths.items(), 1):
        expert = names.EXPERT.match(path)
        if expert and (stack := expert["experts"]) in apart:
            apart.remove(stack)
            modules.replace_module(model, stack, experts.Experts(model.get_submodule(stack)))
        if identity not in swapped:
            own = None if expert else transform
            swapped[identity] = _quantize(model.get_submodule(path), activations, rule, own)
        modules.replace_module(model, path, swapped[identity])
        progress("Quantizing", done, len(paths))
    modules.share_transforms(model)
    make_saveable(model)
    return model


def _quantize(
    module: nn.Module, activations: str, rule: str, transform: Tensor | str | None
) -> MXFP4Linear:
    weight = modules.linear_weight(module)
    assert weight is not None
    linear = modules.dense_linear(weight.detach(), getattr(module, "bias", None))
    return MXFP4Linear.from_linear(linear, activations, rule, transform)


def _survey(model: nn.Module, patterns: names.IgnoreList) -> tuple[set[str], dict[str, int]]:
    """The stacks of experts, and the layers to swap, numbered alike where they are one module.

    It changes nothing, so a weight that is refused leaves the model as it was.
    """
    found = dict(model.named_modules(remove_duplicate=False))
    stacks = {path for path, module in found.items() if experts.is_stacked(module)}
    for stack in stacks:
        found |= dict(experts.Experts(found[stack]).named_modules(prefix=stack))
    tied = {id(module.weight) for module in found.values() if isinstance(module, nn.Embedding)}
    is_transformers = hasattr(model, "save_pretrained")
    paths = {}
    for path, module in found.items():
        weight = modules.linear_weight(module)
        if weight is None:
            continue
        role = names.reason_to_keep(path) if is_transformers else None
        if patterns.match(path) or (role == names.HEAD and patterns.match("lm_head")):
            continue
        if role not in (None, names.HEAD) or id(weight) in tied:
            logger.info("%s stays unquantized: %s", path, role or "tied to an embedding")
        elif not names.EXPERT.match(path) and modules.weight_is_read(model, path):
            logger.warning("%s stays unquantized: the model reads its weight directly", path)
        elif weight.is_meta:
            raise ValueError(f"{path} has no values (it is on the meta device): use load_model")
        else:
            require_finite(weight, path)
            paths[path] = id(module)
    for path, parameter in model.named_parameters():
        if parameter.dim() == 3 and "experts" in path and path.rpartition(".")[0] not in stacks:
            logger.warning("%s stays unquantized: experts of an unknown arrangement", path)
    return stacks, paths
