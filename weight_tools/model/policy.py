"""Which of a model's matrices go into MXFP4, and why the others do not."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from weight_tools.checkpoint.matrices import Matrix
from weight_tools.codec import BLOCK, require_weight_shape
from weight_tools.model import servers
from weight_tools.model.entries import Entry, Role
from weight_tools.model.map import ModelMap
from weight_tools.patterns import IgnoreList

_MOST_UNKNOWN = 0.2  # of the weights in the stack of blocks


@dataclass
class Selection:
    chosen: dict[str, Matrix] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)  # the reason, by layer or tensor
    notes: list[str] = field(default_factory=list)

    def keep(self, name: str, reason: str) -> None:
        del self.chosen[name]
        self.kept[name] = reason


@dataclass(frozen=True)
class Policy:
    """The allow-list: linear layers and experts in the stack of blocks, and nothing else."""

    ignore: IgnoreList
    # Forms of storage that a quantized source chose for the layers that it found too sensitive.
    left_by_source: tuple[str | None, ...] = ()
    for_writing: bool = False  # files hold whole blocks only, and fused layers all in one form
    roles: tuple[Role, ...] = (Role.BLOCK,)
    prefix: str = ""  # of the model's names, where it is a part of a larger module

    def reasons(self, layer: str, parts: Sequence[Entry]) -> list[str | None]:
        """Why each part of a server's `layer` stays unquantized. None where it does not."""
        own = [self._reason(layer, part) for part in parts]
        cause = next(((p, reason) for p, reason in zip(parts, own, strict=True) if reason), None)
        if cause is None:
            return own
        shared = f"servers run it as one layer with {cause[0].name.rpartition('.')[2]}: {cause[1]}"
        return [
            reason or (None if part.matrix.is_mxfp4 and not self.for_writing else shared)
            for part, reason in zip(parts, own, strict=True)
        ]

    def ignored(self, layer: str, entry: Entry) -> str | None:
        """The user's pattern that selects `entry`."""
        names = *entry.spellings, layer, servers.fused_name(entry.name)
        return self.ignore.match(*(self.prefix + name for name in dict.fromkeys(names)))

    def _reason(self, layer: str, entry: Entry) -> str | None:
        matrix = entry.matrix
        if pattern := self.ignored(layer, entry):
            return f"ignored by {pattern!r}"
        if matrix.is_mxfp4 and entry.role not in (Role.EMBEDDING, Role.UNKNOWN):
            return None
        if entry.role not in self.roles:
            return str(entry.role)
        if reason := servers.reason_to_keep(entry.name):
            return reason
        if matrix.storage in self.left_by_source:
            return "not MXFP4 in the source" if matrix.scheme else "unquantized in the source"
        if matrix.k % BLOCK and (self.for_writing or matrix.k < BLOCK):
            return f"K={matrix.k} is no multiple of {BLOCK}"
        return None


def select(model: ModelMap, policy: Policy) -> Selection:
    selection, reasons = Selection(), dict[str, str | None]()
    for layer, parts in model.layers.items():
        reasons.update(
            zip((part.name for part in parts), policy.reasons(layer, parts), strict=True)
        )
    for name, entry in model.entries.items():
        if reason := reasons[name]:
            selection.kept[name] = reason
        else:
            require_size(name, entry.matrix.n, entry.matrix.k)
            selection.chosen[name] = entry.matrix
    for key, role in model.others.items():
        pattern = policy.ignore.match(name := key.removesuffix(".weight"))
        selection.kept[name] = f"ignored by {pattern!r}" if pattern else str(role)
    selection.notes += policy.ignore.complaints()
    if model.why_guessed:
        selection.notes.append(f"layers were told by their names alone: {model.why_guessed}")
    return selection


def require_size(name: str, n: int, k: int) -> None:
    try:
        require_weight_shape(n, k)
    except ValueError as error:
        raise ValueError(f"{name}: {error}; put it in the ignore list") from None


def require_coverage(model: ModelMap, selection: Selection) -> None:
    """Refuse to hand back, as quantized, a model of which much is not."""
    sizes = {name: entry.matrix.n * entry.matrix.k for name, entry in model.entries.items()}
    known = sum(sizes[name] for name, entry in model.entries.items() if entry.role == Role.BLOCK)
    for key in model.others:
        sizes[key.removesuffix(".weight")] = math.prod(model.checkpoint.weights[key].shape)
    unknown = {name: sizes[name] for name, why in selection.kept.items() if why == Role.UNKNOWN}
    share = sum(unknown.values()) / max(1, known + sum(unknown.values()))
    if share > _MOST_UNKNOWN:
        raise ValueError(
            f"{share:.0%} of the weights in this model's blocks are in an arrangement that is not "
            f"supported, such as {max(unknown, key=unknown.__getitem__)}: to quantize only the "
            "rest, put those in the ignore list"
        )


def require_alike(model: ModelMap, schemes: Mapping[str, object]) -> None:
    """Refuse to write what a server runs as one layer in several forms."""
    for layer, parts in model.layers.items():
        if len({schemes.get(part.name) for part in parts}) > 1:
            raise parts_differ(layer)


def require_format(model: ModelMap, packed: Collection[str], format: str) -> None:
    """Quark's config has no place for a mark that would stop a server from misreading it."""
    if format == "quark" and model.needs_gpt_oss_format(packed):
        raise ValueError(
            "plain vLLM would skip gpt-oss's experts in Quark's format: use the format gpt-oss "
            "for stock tools, or the default for mxfp4-linear"
        )


def parts_differ(layer: str) -> ValueError:
    return ValueError(
        f"servers run {layer} as one layer, but its parts differ in their activations or "
        "transforms, or in being quantized: quantize the original model again, all parts alike"
    )


def policy_for(model: ModelMap, ignore: Iterable[str] | str, for_writing: bool = False) -> Policy:
    checkpoint, left = model.checkpoint, list[str | None]()
    if checkpoint.is_quantized:
        left = [None, "fp8"] if checkpoint.scheme.has_mxfp4 else [None]
    return Policy(IgnoreList(ignore), tuple(left), for_writing)
