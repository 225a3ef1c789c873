"""What planning must do without: what the user switched off, and what warm-up found wrong.

Each is named as a path, a kernel of one, or a feature, as `Problem.unavailable` takes them.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch

from mxfp4_linear.backends.probes.common import versions
from mxfp4_linear.notices import warn_once
from mxfp4_linear.planning import names

DISABLE_VARIABLE = "MXFP4_LINEAR_DISABLE"


@dataclass
class Findings:
    """Of this process."""

    wrong: dict[tuple[torch.device, str], set[str]] = field(
        default_factory=lambda: defaultdict(set)
    )
    right: set[Hashable] = field(default_factory=set)  # checks that need not run again
    layers: dict[Hashable, None] = field(default_factory=dict)  # to check again if plans change


findings = Findings()
_selected: frozenset[str] = frozenset()


def select(disabled: Iterable[str]) -> None:
    global _selected
    _selected = names.parse(disabled)


def disabled() -> frozenset[str]:
    return _selected | _from_environment(os.environ.get(DISABLE_VARIABLE, ""))


def wrong(device: torch.device, activations: str) -> frozenset[str]:
    return frozenset(findings.wrong[device, activations])


def condemn(name: str, device: torch.device, activations: str, fault: str, instead: str) -> None:
    findings.wrong[device, activations].add(name)
    report(name, activations, fault, instead)


def report(name: str, activations: str, fault: str, instead: str) -> None:
    warn_once(
        f"{name} failed its check with {activations} activations ({fault}), so {instead} runs in "
        f"its place. Please report this: {versions()}"
    )


@functools.cache
def _from_environment(value: str) -> frozenset[str]:
    try:
        return names.parse(name for name in value.split(",") if name.strip())
    except ValueError as error:
        raise ValueError(f"{DISABLE_VARIABLE}: {error}") from None
