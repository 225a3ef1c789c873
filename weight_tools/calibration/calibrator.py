"""The two passes of a calibration: a survey that assigns precisions, then the fit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from weight_tools.calibration import sensitivity
from weight_tools.calibration.choice import Fitted
from weight_tools.calibration.fitting import LayerFit
from weight_tools.calibration.sample import SampleSource
from weight_tools.calibration.sites import DecoderLayer, Model, Site, find_sites
from weight_tools.calibration.store import recall, store
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.convert.layers import Calibrated
from weight_tools.convert.recipe import Recipe
from weight_tools.model.map import ModelMap
from weight_tools.progress import Progress, silent

_SURVEY_WINDOWS = 4


@dataclass(frozen=True)
class TextCalibrator:
    """`build` makes a model for the chosen layers. `notify` takes what the user should hear."""

    source: SampleSource
    build: Callable[[ModelMap, Collection[str]], Model]
    notify: Callable[[str], None]
    progress: Progress = silent

    def record(self) -> dict[str, Any]:
        return self.source.record()

    def run(
        self, layout: ModelMap, chosen: Mapping[str, Matrix], recipe: Recipe, work: Path
    ) -> Calibrated:
        sample = self.source.read(work)
        model = self.build(layout, set(chosen))
        paths = [work / f"calibrated-{index}" for index in range(len(model))]
        if done := sum(path.exists() for path in paths):
            self.notify(f"resuming: {done} of {len(paths)} decoder layers are already calibrated")
        precisions = self._survey(model, sample.tokens, recipe)
        result, usual = Calibrated(), recipe.activations_for(is_fitted=True, any_fitted=True)

        def fit(layer: DecoderLayer) -> None:
            own, path = precisions[layer.index], paths[layer.index]
            by_name = {name: mode for site, mode in own.items() for name in site.names}
            by_name |= {name: usual for experts in layer.experts for name in experts.linears}
            stored = recall(path, by_name) if path.exists() else {}
            known = {n: _fitted(*entry, layer.hidden.device) for n, entry in stored.items()}
            fitted = LayerFit(layer, sample, own, recipe, known, self.notify).run()
            if not stored:
                store(path, fitted)
            for name, (matrix, error) in recall(path, by_name).items():
                if matrix.is_mxfp4:
                    result.matrices[name], result.errors[name] = matrix, error
                else:
                    result.kept[name] = matrix
            # Layers that are only run again are quick, and would spoil the estimate of time left.
            if layer.index + 1 >= done:
                self.progress("Calibrating", layer.index + 1, len(model))
            else:
                self.progress("Resuming", layer.index + 1, done - 1)

        if not done:
            self.progress("Calibrating", 0, len(model))
        model.sweep(sample.tokens.repeat(2, 1), fit)
        return result

    def _survey(
        self, model: Model, tokens: Tensor, recipe: Recipe
    ) -> dict[int, dict[Site, str | None]]:
        """Each layer's sites with their activations; None for those to leave unquantized."""
        usual = recipe.activations_for(is_fitted=True, any_fitted=True)
        sites: dict[int, list[Site]] = {}
        of_inputs: dict[Site, float] = {}
        of_both: dict[Site, float] = {}

        def measure(layer: DecoderLayer) -> None:
            sites[layer.index] = find_sites(layer)
            exact = layer.run()
            for site in sites[layer.index]:
                arguments = layer, site, exact, recipe.transform, usual
                if recipe.mxfp8_share:
                    of_inputs[site] = sensitivity.harm(*arguments, weights=False)
                if recipe.unquantized_share:
                    of_both[site] = sensitivity.harm(*arguments, weights=True)
            layer.run()  # the next layer is measured on exact inputs too
            self.progress("Surveying", layer.index + 1, len(model))

        is_mixed = recipe.mxfp8_share or recipe.unquantized_share
        model.sweep(tokens[:_SURVEY_WINDOWS] if is_mixed else tokens[:1, :32], measure)
        total = sum(site.weights for found in sites.values() for site in found)
        dense = sensitivity.most_sensitive(of_both, recipe.unquantized_share * total)
        others = {site: harm for site, harm in of_inputs.items() if site not in dense}
        finer = sensitivity.most_sensitive(others, recipe.mxfp8_share * total)
        chosen: dict[Site, str | None] = {**dict.fromkeys(finer, "mxfp8"), **dict.fromkeys(dense)}
        return {i: {site: chosen.get(site, usual) for site in found} for i, found in sites.items()}


def _fitted(matrix: Matrix, error: float, device: torch.device) -> Fitted:
    transform = matrix.read_transform()
    on_device = None if transform is None else transform.to(device)
    weight = matrix.read_mxfp4() if matrix.is_mxfp4 else matrix.read()
    return Fitted(weight.to(device), on_device, error)
