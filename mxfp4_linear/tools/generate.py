"""Answers one prompt with a model in MXFP4."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import TextStreamer

from mxfp4_linear.experts import MXFP4Experts
from mxfp4_linear.integrations.transformers import load_model
from mxfp4_linear.integrations.transformers.modules import count_weights, packed_modules
from mxfp4_linear.integrations.transformers.text import context_length
from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer, render_chat
from mxfp4_linear.linear import MXFP4Linear
from weight_tools.checkpoint.files import Location, OnHub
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
    system: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    revision: str | None = None,
    on_text: Callable[[str], None] = lambda text: None,
    progress: Progress = silent,
) -> Generation:
    """Answer through the chat template, if there is one. `on_text` gets it as it comes.

    At a `temperature` of 0 each token is the likeliest; above, it is sampled.
    """
    if max_new_tokens < 1 or not prompt:
        raise ValueError("give a prompt that is not empty, and ask for at least one new token")
    if not (0 <= temperature < math.inf and 0 < top_p <= 1):
        raise ValueError("the temperature is 0 or more, and top-p is above 0 and at most 1")
    if not temperature and (top_p < 1 or seed is not None):
        raise ValueError("top-p and a seed are for sampling: give a temperature above 0")
    model = OnHub.of(model, revision=revision)
    checkpoint = Checkpoint.open(model, weights=False)
    tokenizer = load_tokenizer(checkpoint)
    inputs = _encode(tokenizer, prompt, system)
    length, context = inputs.input_ids.shape[1], context_length(checkpoint)
    if context and length >= context:
        raise ValueError(f"the prompt has {length} tokens, and the model's context only {context}")
    loaded: Any = load_model(model, device, activations, progress=progress)
    if not loaded.can_generate():
        raise ValueError(f"{type(loaded).__name__} does not generate text: name a language model")
    layers = list(packed_modules(loaded))
    for done, layer in enumerate(layers, 1):
        if isinstance(layer, MXFP4Linear) and not layer.codes.is_cpu:
            layer.warm_up(1, loaded.dtype)
            progress("Compiling", done, len(layers))
    streamer = _Streamer(tokenizer, on_text)
    room = min(max_new_tokens, context - length) if context else max_new_tokens
    sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
    with torch.random.fork_rng([loaded.device] if loaded.device.type == "cuda" else []):
        torch.manual_seed(secrets.randbits(63) if seed is None else seed)
        loaded.generate(
            **inputs.to(loaded.device),
            max_new_tokens=room,
            num_beams=1,
            streamer=streamer,
            **(sampling if temperature else {"do_sample": False}),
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


def _encode(tokenizer: Any, prompt: str, system: str | None) -> Any:
    if not tokenizer.chat_template:
        if system is not None:
            raise ValueError("the model has no chat template, so it takes no system prompt")
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    turns = {"system": system, "user": prompt}
    chat = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    text = render_chat(tokenizer, chat, add_generation_prompt=True)
    return tokenizer(
        text, add_special_tokens=False, return_tensors="pt", return_token_type_ids=False
    )


def _weight_bytes(model: Any, layers: list[MXFP4Linear | MXFP4Experts]) -> tuple[int, int]:
    dense = sum(parameter.nbytes for parameter in model.parameters())
    elements = sum(map(count_weights, layers))
    packed = sum(buffer.nbytes for buffer in nn.ModuleList(layers).buffers())
    return dense + elements * model.dtype.itemsize, dense + packed
