"""`mxfp4 convert` as a function."""

from functools import partial
from typing import Any

import torch

from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.notices import logger
from weight_tools import convert as conversion
from weight_tools.calibration import Sample, TextCalibrator
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.progress import Progress, silent

# Neighbouring windows share a topic, so they are drawn from this many times as much text.
_POOL = 8


def convert(
    source: Location,
    dest: Location,
    *,
    calibration: Location | None = None,
    windows: int = 48,
    window_size: int | None = None,
    device: torch.device | str = "auto",
    dry_run: bool = False,
    progress: Progress = silent,
    **recipe: Any,
) -> conversion.Report:
    """Write `source` to the folder `dest` in MXFP4. `recipe` takes the fields of `Recipe`.

    With a `calibration` text file, weights are fitted to `windows` windows spread over it.
    """
    options, target = conversion.Recipe(**recipe), usable_device(device)
    calibrator = None
    if calibration is not None:
        # Plain conversion builds no model, and is spared seconds of importing transformers.
        from mxfp4_linear.integrations.transformers.layered import LayeredModel
        from mxfp4_linear.integrations.transformers.text import read_windows

        checkpoint = Checkpoint.open(source, weights=False)
        pool = read_windows(calibration, checkpoint, _POOL * windows, window_size)
        sample = Sample.draw(pool, windows, checkpoint.setting("vocab_size") or 0, str(calibration))
        build = partial(LayeredModel, device=target)
        calibrator = TextCalibrator(sample, build, logger.warning, progress)
    return conversion.convert(
        source, dest, options,
        calibrator=calibrator, device=target, dry_run=dry_run, progress=progress,
    )  # fmt: skip
