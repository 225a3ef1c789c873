import torch

from mxfp4_linear import MXFP4Linear
from tests.checkpoints import rounded
from weight_tools.calibration import DecoderLayer, fit_transforms


class Stack:
    """Two layers whose norm, like a trained model's, makes a few inputs far larger."""

    def __init__(self, device="cpu", noise=0.0):
        torch.manual_seed(0)
        self.table = torch.randn(100, 64).to(device) * (1 + noise * torch.randn(100, 64).to(device))
        self.gain = torch.ones(64, device=device).index_fill(
            0, torch.tensor([3, 40]).to(device), 20
        )
        sizes = {"gate": (64, 48), "up": (64, 48), "down": (48, 64), "unused": (64, 64)}
        self.layers = [
            {f"{i}.{n}": torch.nn.Linear(*size).to(device) for n, size in sizes.items()}
            for i in range(2)
        ]
        self.runs, self.tokens = 0, None

    def __len__(self):
        return 2

    @torch.no_grad()
    def sweep(self, tokens, visit):
        self.tokens, hidden = tokens, self.table[tokens]
        for index, linears in enumerate(self.layers):

            def run(hidden=hidden, linears=linears):
                gate, up, down, _ = linears.values()
                x = hidden * self.gain
                self.runs += 1
                self.output = hidden + down(gate(x).sigmoid() * up(x))
                return self.output

            visit(DecoderLayer(index, linears, hidden, run))
            hidden = self.output


def test_one_pass_gives_each_site_of_whole_blocks_one_transform(device):
    model = Stack(device)
    transforms = fit_transforms(model, 100, bos=7)
    assert transforms.keys() == {"0.gate", "0.up", "1.gate", "1.up"} and model.runs == 2
    first = transforms["0.gate"]
    assert first is transforms["0.up"] and not torch.equal(first, transforms["1.up"])
    assert (first.shape, first.dtype, first.is_cpu) == ((2, 32, 32), torch.bfloat16, True)
    assert model.tokens.unique().tolist() == list(range(100))
    assert 0.5 <= (model.tokens[:, 0] == 7).float().mean() < 0.6


@torch.no_grad()
def test_it_halves_the_real_layers_error_on_inputs_that_it_never_saw():
    model = Stack()
    linear, x = model.layers[0]["0.up"], torch.randn(200, 64) * model.gain
    layer = MXFP4Linear.from_linear(linear, "mxfp4", transform=fit_transforms(model, 100)["0.up"])
    plain = rounded(x) @ rounded(linear.weight).T + linear.bias
    assert (layer(x) - linear(x)).norm() < 0.5 * (plain - linear(x)).norm()


def test_other_arithmetic_and_another_seed_of_the_caller_give_matching_transforms(device):
    first, model = fit_transforms(Stack(), 100), Stack(device, noise=1e-6)
    torch.manual_seed(1)
    for name, matrices in fit_transforms(model, 100).items():
        assert (matrices.float() - first[name]).norm() < 1e-3 * matrices.float().norm()
