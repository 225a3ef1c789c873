"""`eval`'s error after each decoder layer, as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from mxfp4_linear.tools.eval import Evaluation
from mxfp4_linear.tools.plots.saving import save


def plot_errors(evaluation: Evaluation, path: Path) -> None:
    if not evaluation.error_by_layer:
        raise ValueError("the plot needs a reference whose layers have the model's shapes")
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(evaluation.error_by_layer)), evaluation.error_by_layer)
    axes.set(xlabel="decoder layer", ylabel="relative error of its output")
    axes.set_title(f"KL {evaluation.kl:.3f} with {', '.join(evaluation.activations)} activations")
    save(figure, path, dpi=150)
