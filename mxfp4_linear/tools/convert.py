"""`mxfp4 convert` as a function."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import load_model
from mxfp4_linear.integrations.transformers.fitting import fit_checkpoint, stand_ins
from mxfp4_linear.integrations.transformers.layered import LayeredModel, obstacle
from mxfp4_linear.integrations.transformers.mapping import open_map
from mxfp4_linear.integrations.transformers.records import describe
from mxfp4_linear.integrations.transformers.sampling import SelfWritten
from mxfp4_linear.integrations.transformers.text import read_windows, window_length
from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer
from mxfp4_linear.notices import logger
from weight_tools import convert as conversion
from weight_tools.calibration import Sample, SampleSource, TextCalibrator
from weight_tools.checkpoint.files import Location, OnHub
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.progress import Progress, silent

# Neighbouring windows share a topic, so they are drawn from this many times as much text.
_POOL = 8


def convert(
    source: Location,
    dest: Location,
    *,
    calibration: Location | Iterable[Any] | None = None,
    windows: int = 48,
    window_size: int | None = None,
    device: torch.device | str = "auto",
    dry_run: bool = False,
    revision: str | None = None,
    progress: Progress = silent,
    **recipe: Any,
) -> conversion.Report:
    """Write `source` to the folder `dest` in MXFP4. `recipe` takes the fields of `Recipe`.

    With `calibration`, weights are fitted to `windows` windows spread over it. It is a text or
    JSONL file, a list of texts or chats, or "auto" for text that the model writes itself.
    """
    options, target = conversion.Recipe(**recipe), usable_device(device)
    source = OnHub.of(source, revision=revision)
    layout = open_map(source, weights=not dry_run)
    calibrator = fit = None
    if options.transform == "wush" and dry_run:
        fit = partial(stand_ins, layout)
    elif options.transform == "wush":
        fit = partial(fit_checkpoint, layout, target, progress)
    if (calibration is not None or fit) and (reason := obstacle(layout)):
        raise ValueError(f"the model cannot be fitted or calibrated: {reason}")
    if calibration is not None:
        text = _calibration_text(source, calibration, windows, window_size, target, progress)
        build = partial(LayeredModel, device=target)
        calibrator = TextCalibrator(text, build, logger.warning, progress)
    return conversion.convert(
        layout,
        dest,
        options,
        calibrator=calibrator,
        fit=fit,
        device=target,
        dry_run=dry_run,
        progress=progress,
    )


def _calibration_text(
    source: Location,
    text: Location | Iterable[Any],
    windows: int,
    window_size: int | None,
    device: torch.device,
    progress: Progress,
) -> SampleSource:
    checkpoint = Checkpoint.open(source, weights=False)
    size = window_length(checkpoint, windows, window_size)
    if isinstance(text, str) and text == "auto":
        # Each token needs every layer, so the whole model is held, in 4 bits. Fitted transforms
        # halve what those cost its text.
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        load = partial(
            load_model, source, device, "bf16", dtype=dtype, transform="wush", progress=progress
        )
        tokenizer = load_tokenizer(checkpoint)
        return SelfWritten(load, tokenizer, windows, size, logger.warning, progress)
    pool = read_windows(text, checkpoint, _POOL * windows, size)
    return Sample.draw(pool, windows, checkpoint.setting("vocab_size") or 0, describe(text))
