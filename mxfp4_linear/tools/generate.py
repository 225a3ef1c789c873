"""Answers one prompt with a model in MXFP4."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import TextStreamer

from mxfp4_linear.integrations.transformers import load_model
from mxfp4_linear.integrations.transformers.text import context_length
from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer, render_chat
from mxfp4_linear.linear import MXFP4Linear
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.progress import Progress, silent


@dataclass(frozen=True)
class Generation:
    text: str
    new_tokens: int
    tokens_per_second: float  # from the first new token on, which leaves out prefill
    bytes_before: int  # the weights, were they not quantized
    bytes_after: int
    device: str
    activations: list[str]


def generate(
    model: Location,
    prompt: str,
    *,
    max_new_tokens: int = 128,
    activations: str = "auto",
    device: torch.device | str = "auto",
    on_text: Callable[[str], None] = lambda text: None,
    progress: Progress = silent,
) -> Generation:
    """Decode greedily, through the chat template if there is one. `on_text` gets it as it comes."""
    if max_new_tokens < 1 or not prompt:
        raise ValueError("give a prompt that is not empty, and ask for at least one new token")
    checkpoint = Checkpoint.open(model, weights=False)
    tokenizer = load_tokenizer(checkpoint)
    inputs = _encode(tokenizer, prompt)
    length, context = inputs.input_ids.shape[1], context_length(checkpoint)
    if context and length >= context:
        raise ValueError(f"the prompt has {length} tokens, and the model's context only {context}")
    loaded: Any = load_model(model, device, activations, progress=progress)
    if not loaded.can_generate():
        raise ValueError(f"{type(loaded).__name__} does not generate text: name a language model")
    layers = [module for module in loaded.modules() if isinstance(module, MXFP4Linear)]
    for done, layer in enumerate(layers, 1):
        if not layer.codes.is_cpu:
            layer.warm_up(1, loaded.dtype)
            progress("Compiling", done, len(layers))
    streamer = _Streamer(tokenizer, on_text)
    room = min(max_new_tokens, context - length) if context else max_new_tokens
    loaded.generate(
        **inputs.to(loaded.device),
        max_new_tokens=room,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )
    _, *times = streamer.times
    timed = times if len(times) > 1 else streamer.times
    speed = (len(timed) - 1) / (timed[-1] - timed[0])
    modes = sorted({layer.activations for layer in layers})
    return Generation(
        streamer.text, len(times), speed, *_weight_bytes(loaded, layers), str(loaded.device), modes
    )


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text, self.text = on_text, ""
        self.times: list[float] = []  # of the prompt, then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._on_text(text)


def _encode(tokenizer: Any, prompt: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    text = render_chat(tokenizer, chat, add_generation_prompt=True)
    return tokenizer(
        text, add_special_tokens=False, return_tensors="pt", return_token_type_ids=False
    )


def _weight_bytes(model: Any, layers: list[MXFP4Linear]) -> tuple[int, int]:
    dense = sum(parameter.nbytes for parameter in model.parameters())
    elements = sum(layer.in_features * layer.out_features for layer in layers)
    packed = sum(buffer.nbytes for buffer in nn.ModuleList(layers).buffers())
    return dense + elements * model.dtype.itemsize, dense + packed
