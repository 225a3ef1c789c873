"""Times `mxfp4 convert` beside llm-compressor and a plain copy, and measures its peak memory.

    python benchmarks/convert.py --gigabytes 1 --peer-python VENV/bin/python

VENV holds `llmcompressor`, which pins its own transformers; without it only we and the copy run.
The source has Llama-3.2-1B's layer shapes and random bf16 weights. Each contestant is a fresh
process that uses every core. "call" leaves out Python's start and the imports; "process" does not.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from weight_tools.checkpoint.destination import Destination
from weight_tools.checkpoint.shards import Job, Result, plan_shards
from weight_tools.checkpoint.tensors import Spec
from weight_tools.progress import silent

TARGET_SPEEDUP, TARGET_PEAK_MIB = 3, 600
HIDDEN, INNER, KEY_VALUE, VOCABULARY = 2048, 8192, 512, 16384
LAYER = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEY_VALUE, HIDDEN),
    "self_attn.v_proj": (KEY_VALUE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}
OURS, PEER = "mxfp4 convert", "llm-compressor"
CONTESTANTS = {
    "copy": ("from shutil import copytree", "copytree(source, dest)"),
    OURS: ("from mxfp4_linear.tools.convert import convert", "convert(source, dest)"),
    f"{PEER} model_free_ptq": (
        "from llmcompressor import model_free_ptq",
        "model_free_ptq(source, dest, scheme='MXFP4', ignore=['lm_head', 'model.embed_tokens'])",
    ),
    f"{PEER} oneshot": (
        "from llmcompressor import oneshot\n"
        "from llmcompressor.modifiers.quantization import QuantizationModifier\n"
        "from transformers import AutoModelForCausalLM",
        "model = AutoModelForCausalLM.from_pretrained(source)\n"
        "recipe = QuantizationModifier(targets='Linear', scheme='MXFP4', ignore=['lm_head'])\n"
        "oneshot(model=model, recipe=recipe)\n"
        "model.save_pretrained(dest, save_compressed=True)",
    ),
}
SCRIPT = """
import re, sys, time
source, dest = sys.argv[1:]
{}
began = time.perf_counter()
{}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - began, peak)
"""


def make_source(folder: Path, gigabytes: float, shard_bytes: int) -> tuple[int, int]:
    """Returns the bytes of all tensors, and of the largest."""
    per_layer = sum(Spec(torch.bfloat16, shape).nbytes for shape in LAYER.values())
    layers = max(1, round(gigabytes * 1e9 / per_layer))
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    shapes |= {f"model.layers.{i}.{name}": s for i in range(layers) for name, s in LAYER.items()}
    noise = (torch.randn(VOCABULARY * HIDDEN) * 0.02).bfloat16()

    def fill(name: str, shape: tuple[int, ...]) -> Result:
        return {name: noise[: torch.Size(shape).numel()].view(shape)}, {}

    jobs = [
        Job(name, {f"{name}.weight": Spec(torch.bfloat16, s)}, partial(fill, f"{name}.weight", s))
        for name, s in shapes.items()
    ]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    destination, shards = Destination(folder), plan_shards(jobs, shard_bytes)
    with destination.claim(None):
        destination.write_shards(shards, silent)
        destination.publish(shards, config)
    return sum(job.nbytes for job in jobs), max(job.nbytes for job in jobs)


def measure(python: str, name: str, source: Path, dest: Path) -> dict[str, float]:
    command = [python, "-c", SCRIPT.format(*CONTESTANTS[name]), str(source), str(dest)]
    began, cpu = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    process, cpu = time.perf_counter() - began, sum(os.times()[2:4]) - cpu
    call, peak = map(float, done.stdout.splitlines()[-1].split())
    shutil.rmtree(dest)
    return {"call_s": call, "process_s": process, "cpu_s": cpu, "peak_mib": peak / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--shard-gigabytes", type=float, default=1000, help="default: one file")
    parser.add_argument("--peer-python", help="a Python that has llmcompressor")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        source, dest = Path(scratch, "source"), Path(scratch, "dest")
        total, largest = make_source(source, args.gigabytes, int(args.shard_gigabytes * 1e9))
        print(f"{total / 1e9:.2f} GB; the largest tensor has {largest >> 20} MiB")
        for name in CONTESTANTS:
            if python := args.peer_python if name.startswith(PEER) else sys.executable:
                runs = [measure(python, name, source, dest) for _ in range(args.repeats)]
                results[name] = min(runs, key=lambda run: run["call_s"])
                print(
                    name, json.dumps({k: round(v, 2) for k, v in results[name].items()}), flush=True
                )
    ok = results[OURS]["peak_mib"] < TARGET_PEAK_MIB
    for key in ("call_s", "process_s") if args.peer_python else ():
        best = min(result[key] for name, result in results.items() if name.startswith(PEER))
        print(f"{key}: {best / results[OURS][key]:.1f} times the faster {PEER} route")
        ok &= best / results[OURS][key] >= TARGET_SPEEDUP
    sys.exit(0 if ok else "a target was missed")


if __name__ == "__main__":
    main()
