"""The change of weight that cancels a layer's output error, as far as it holds on unseen text."""

import torch
from torch import Tensor

from weight_tools.calibration.inputs import DAMPING, damped

# Plain least squares shrinks a weight to quiet its inputs' noise, and the signal fades with depth.
# Taking this share of the exact inputs into the correlation keeps outputs at about their size.
_EXACT_SHARE = 0.4
_ASSUMED_TOKENS = 0.5  # for each column of K
_NEIGHBOURS = 15  # directions, of similar energy, over which agreement is averaged


class Regression:
    """Least squares from inputs to errors, gathered in two halves that check each other.

    Most of the error is noise from earlier layers. A plain fit would learn some of it, add that
    to every new token, and compound it from layer to layer.
    """

    def __init__(self, weight: Tensor) -> None:
        self._moment, self._noise = weight.new_zeros(2, weight.shape[1], weight.shape[1])
        self._pulls = weight.new_zeros(2, *weight.shape)

    def add(self, half: int, x: Tensor, exact: Tensor, miss: Tensor) -> None:
        """Inputs [tokens, K], the same without any rounding, and what outputs [tokens, N] lack."""
        self._pulls[half] += miss.T @ x.lerp(exact, _EXACT_SHARE)
        noise = exact - x
        self._noise += noise.T @ noise
        x = x.float()
        # The moment is symmetric, so its upper right quarter is left for `solve` to mirror.
        middle = x.shape[1] // 2
        self._moment[:, :middle].addmm_(x.T, x[:, :middle])
        self._moment[middle:, middle:].addmm_(x[:, middle:].T, x[:, middle:])

    def assume(self, prior: Tensor, tokens: int) -> None:
        """Add tokens whose moment is like `prior`, and whose outputs lack nothing.

        `tokens` were added before. Fewer than K of those leave directions unseen, into which GPTQ
        would push its errors.
        """
        share = _ASSUMED_TOKENS * len(prior) / tokens
        self._moment += prior * (share * self._moment.trace() / prior.trace().clamp(min=1e-30))

    def solve(self) -> tuple[Tensor, Tensor]:
        """The change [N, K], and the damped second moment [K, K] of the inputs."""
        moment = damped(self._moment.tril() + self._moment.tril(-1).T)
        # Without the noise here, a direction that only the exact inputs have would blow up.
        energies, directions = torch.linalg.eigh(moment + self._noise)
        energies.clamp_(min=DAMPING * moment.diagonal().mean())  # the noise was summed in 16 bits
        first, second = self._pulls @ directions
        both = first + second
        # Each direction of the input is corrected by the share on which the halves agree.
        size = torch.maximum(first.abs().amax(0), second.abs().amax(0)).clamp_(min=1e-30)
        first, second = first / size, second / size  # or their products could leave fp32's range
        agreed = 4 * (first * second).sum(0) / (first + second).square().sum(0).clamp_(min=1e-30)
        trust = torch.avg_pool1d(
            agreed[None], _NEIGHBOURS, 1, _NEIGHBOURS // 2, count_include_pad=False
        )
        return both.mul_(trust.clamp_(0, 1) / energies) @ directions.T, moment
