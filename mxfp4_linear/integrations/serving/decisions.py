"""What becomes of each of a server's layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.options import Options
from mxfp4_linear.integrations.serving.server import VLLM, Server
from mxfp4_linear.integrations.transformers.fitting import Transforms, Treatment
from mxfp4_linear.planning.devices import Family
from weight_tools.checkpoint.scheme import InputTransform
from weight_tools.codec import BLOCK
from weight_tools.model import guess, servers
from weight_tools.model.entries import Entry, Role
from weight_tools.model.ledger import lacking
from weight_tools.model.map import ModelMap
from weight_tools.model.policy import parts_differ, policy_for, require_size

# The configs' names for the nonlinearities that our experts have. None is for those that omit it.
_EXPERTS_FUNCTIONS = (None, "silu", "swish", "gelu_pytorch_tanh", "gelu_new", "relu2", "swigluoai")
# Latent attention recovers this weight by running an identity matrix through the layer, and keeps
# that copy to decode with.
ABSORBED = "kv_b_proj"
BY_OPTION = f"the option {NAME}.experts"


@dataclass(frozen=True, eq=False)
class Recipe:
    """A layer that is ours."""

    origin: str | None  # how the checkpoint stores it: "mxfp4", "fp8", or None for unquantized
    activations: str  # never "auto"
    rule: str
    transform: InputTransform | None
    codes: str = "weight"  # the name, under the layer, of the tensor that holds its weight
    matrices: Tensor | None = None  # of a transform that was fitted at load
    otherwise: "Recipe | None" = None  # for a shard that would cut that transform's blocks

    @property
    def is_packed(self) -> bool:
        return self.origin == "mxfp4"


@dataclass(frozen=True)
class Keep:
    """A layer that is left to the server."""

    reason: str
    origin: str | None = None  # "mxfp4" or "fp8" where the server is to load it so


class Decisions:
    def __init__(
        self, model: ModelMap, options: Options, family: Family, server: Server = VLLM
    ) -> None:
        self.model, self.options, self.family, self.server = model, options, family, server
        scheme = model.checkpoint.scheme
        self.policy = policy_for(model, options.ignore)
        if scheme.method == "gpt-oss":  # its format has no room for attention in MXFP4
            self.policy = replace(self.policy, left_by_source=())
        elif scheme.has_mxfp4 and options.rule != Options().rule:
            raise ValueError(
                f"the option {NAME}.rule is for weights that are quantized at load, and this "
                "checkpoint is in MXFP4 already: drop it, or serve the original model"
            )
        # gpt-oss's attention is still to be rounded, and so can take the shared transform.
        is_shared = scheme.method == "gpt-oss" and options.transform == "hadamard"
        self.treatment = (
            Treatment(options.activations, False, "hadamard")
            if is_shared
            else Treatment.choose(
                model, options.activations, options.transform, family.has_scaled_cores
            )
        )
        setting = model.checkpoint.setting
        names = map(str, setting("architectures") or ())
        self._shares_keys = bool(setting("num_kv_shared_layers"))
        self.reader = next((name for name in names if name.startswith(server.weight_readers)), None)
        self.experts_function = (
            setting("mlp_hidden_act") or setting("hidden_activation") or setting("hidden_act")
        )

    def fit(self, fit: Callable[[], Transforms]) -> None:
        """Call this first. It runs `fit` if the model's transforms are to be fitted."""
        self.treatment = self.treatment.with_fit(fit)

    def linear(self, layer: str, parts: Sequence[Entry]) -> Recipe | Keep:
        """`parts` are the checkpoint's matrices in `layer`: none, if the map has no such layer."""
        storages = {part.matrix.storage for part in parts}
        self._refuse_ignoring_packed(layer, parts)
        if reason := self._reason_to_keep(layer, parts):
            return Keep(reason, "fp8" if storages == {"fp8"} else None)
        if len(storages) > 1:
            return Keep("its parts are stored in different forms")
        if len({part.matrix.scheme for part in parts if part.matrix.is_mxfp4}) > 1:
            raise parts_differ(layer)
        for part in parts:
            require_size(part.name, part.matrix.n, part.matrix.k)
        recipe = self._recipe(layer, parts)
        # Rounded activations would distort the server's copy, and set prefill apart from it.
        if layer.endswith(ABSORBED):
            otherwise = recipe.otherwise and replace(recipe.otherwise, activations="bf16")
            return replace(recipe, activations="bf16", otherwise=otherwise)
        return recipe

    def experts(self, layer: str, parts: Sequence[Entry]) -> Recipe | Keep:
        """`parts` are all the projections of all the experts of `layer`."""
        schemes = {part.matrix.scheme for part in parts}
        if len(schemes) > 1:
            raise parts_differ(layer)
        scheme = schemes.pop() if schemes else None
        _require_every_expert(parts)
        self._refuse_ignoring_packed(layer, parts)
        if scheme and scheme.transform and scheme.transform.kind != "hadamard":
            raise ValueError(
                f"{layer}: the checkpoint gives each routed expert a transform of its own, which "
                "no server can apply: convert the original model with `mxfp4 convert`"
            )
        if reason := self._reason_to_keep_experts(layer, parts):
            return self.leave_experts(layer, parts, reason)
        return self._recipe(layer, parts)

    def leave_experts(self, layer: str, parts: Sequence[Entry], reason: str) -> Keep:
        """For the server's own kernels, if they would get the checkpoint right."""
        checkpoint, scheme = self.model.checkpoint, parts[0].matrix.scheme if parts else None
        is_gpt_oss = checkpoint.setting("model_type") == "gpt_oss"
        if scheme and scheme.transform:
            fault = "cannot transform the inputs of routed experts"
        elif scheme and is_gpt_oss and checkpoint.scheme.method != "gpt-oss":
            fault = "take gpt-oss's experts only as `mxfp4 convert --format gpt-oss` writes them"
        else:
            return Keep(reason, scheme.weights if scheme else None)
        kernels = f"{self.server.name}'s kernels"
        raise ValueError(f"{layer} would go to {kernels} ({reason}), which {fault}")

    def _reason_to_keep_experts(self, layer: str, parts: Sequence[Entry]) -> str | None:
        if not parts:
            return self._reason_by_name(layer) or "its tensors are in no known arrangement"
        if reason := self._reason_to_keep(layer, parts):
            return reason
        if self.experts_function not in _EXPERTS_FUNCTIONS:
            return f"the nonlinearity {self.experts_function}"
        return BY_OPTION if self.options.experts != "ours" else None

    def _reason_to_keep(self, layer: str, parts: Sequence[Entry]) -> str | None:
        if self.reader:
            return f"the server's code for {self.reader} reads weights directly"
        if not parts:
            return self._reason_by_name(layer)
        if any(part.role == Role.HEAD for part in parts):
            return str(Role.HEAD)
        if len(parts) == 1 and parts[0].name.endswith(".q_proj") and self._shares_keys:
            return "the server builds it with keys and values that no tensor fills"
        return next(filter(None, self.policy.reasons(layer, parts)), None)

    def _reason_by_name(self, layer: str) -> str | None:
        parent, dot, leaf = layer.rpartition(".")
        names = layer, *(parent + dot + part for part in servers.parts_of(leaf))
        if pattern := self.policy.ignore.match(*names):
            return f"ignored by {pattern!r}"
        if (role := guess.role_of(layer)) != Role.BLOCK:
            return str(role)
        unmatched = "no quantized matrix has its name and size"
        is_left = None in self.policy.left_by_source
        return servers.reason_to_keep(layer) or (unmatched if is_left else None)

    def _refuse_ignoring_packed(self, layer: str, parts: Sequence[Entry]) -> None:
        packed = [part for part in parts if part.matrix.is_mxfp4]
        if any(self.policy.ignored(layer, part) for part in packed):
            raise ValueError(
                f"{NAME}.ignore selects {layer}, which the checkpoint holds only in MXFP4: "
                "drop the pattern, or convert the original model with --ignore"
            )

    def _recipe(self, layer: str, parts: Sequence[Entry]) -> Recipe:
        checkpoint, treatment, rule = self.model.checkpoint, self.treatment, self.options.rule
        matrix = parts[0].matrix if parts else None
        origin = matrix.storage if matrix else None
        if matrix and matrix.scheme and matrix.is_mxfp4:
            activations = treatment.activations(matrix.scheme.activations)
            codes = matrix.stored.name.rpartition(".")[2]
            return Recipe(origin, activations, rule, matrix.scheme.transform, codes)
        if not checkpoint.tensors and checkpoint.scheme.has_mxfp4:  # the server makes up weights
            scheme = checkpoint.scheme.stored_as("mxfp4", parts[0].spellings if parts else [layer])
            return Recipe(None, treatment.activations(scheme.activations), rule, scheme.transform)
        is_rotated = treatment.transform == "hadamard" and not (parts and parts[0].expert)
        rotation = InputTransform("hadamard", BLOCK) if is_rotated else None
        plain = Recipe(origin, treatment.activations(), rule, rotation)
        fitted = [treatment.fitted.get(part.name) for part in parts]
        if not fitted or fitted[0] is None or not all(_equal(fitted[0], each) for each in fitted):
            return plain
        return replace(
            plain,
            activations=treatment.activations(is_fitted=True),
            transform=InputTransform("per_block", BLOCK),
            matrices=fitted[0],
            otherwise=plain if treatment.is_optional else None,
        )


def _equal(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and torch.equal(one, other)


def _require_every_expert(parts: Sequence[Entry]) -> None:
    """Where names were all that the map had to go by, no ledger has counted them."""
    held = {part.expert for part in parts if part.expert}
    kinds = {(expert.stack, part) for expert in held for part in (expert.part, "down_proj")}
    for number in range(len({expert.number for expert in held})):
        for stack, part in kinds:
            if (stack, number, part) not in held:
                raise lacking([f"{stack}.{number}.{part}"])
