"""Real SGLang on the CPU, through the test platform, in a process of its own."""

import json
import multiprocessing
import os
import sys
from typing import Any, NamedTuple

ENVIRONMENT = {
    # Without an address of its own, SGLang looks for one by way of a public DNS server.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",  # or it wants a NUMA node for each rank
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # SGLang would compile a few helpers, for half a minute
}
SMALL_ENGINE = {
    "quantization": "mxfp4_linear",
    "device": "cpu",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_total_tokens": 1024,
    "chunked_prefill_size": 64,
    "mem_fraction_static": 0.8,
    "log_level": "info",
}
PROMPTS = [list(range(3, 3 + length)) for length in (1, 7, 90)]  # the last spans two chunks
_PATIENCE = 600


class Refused(Exception):
    """SGLang stopped. The message is its log."""


class Outcome(NamedTuple):
    result: Any
    log: str


def decode(engine, **request):
    """Prompts, and each generated token with its log-probability."""
    engine.flush_cache()
    sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    request |= {"input_ids": PROMPTS, "sampling_params": sampling, "return_logprob": True}
    answers = engine.generate(**request)
    generated = [answer["meta_info"]["output_token_logprobs"] for answer in answers]
    return [
        (prompt, [(token, logprob) for logprob, token, _ in tokens])
        for prompt, tokens in zip(PROMPTS, generated, strict=True)
    ]


def serve(log_file, model, options=None, then=decode, prepare=None, **arguments):
    """`then(engine)`. `options` are ours, and `arguments` are SGLang's.

    `prepare()` runs first, and the ranks inherit what it changes.
    """
    ours = {"json_model_override_args": json.dumps({"mxfp4_linear": options})} if options else {}
    arguments = SMALL_ENGINE | {"model_path": str(model)} | ours | arguments
    return call(log_file, _with_engine, arguments, then, prepare)


def call(log_file, function, *arguments):
    """`function(*arguments)` in a new process that has imported SGLang."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.integrations.sglang.preload"])
    answer, sender = context.Pipe(duplex=False)
    environment = os.environ | ENVIRONMENT
    process = context.Process(
        target=_enter, args=(log_file, environment, sender, function, arguments)
    )
    process.start()
    sender.close()
    try:
        assert answer.poll(_PATIENCE), f"SGLang hangs: {log_file.read_text()}"
        return Outcome(answer.recv(), log_file.read_text())
    except EOFError:
        lines = log_file.read_text().splitlines()
        raise Refused("\n".join(line for line in lines if "server_args=" not in line)) from None
    finally:
        process.kill()
        process.join()


def _enter(log_file, environment, sender, function, arguments):
    os.environ.update(environment)
    with open(log_file, "w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    sender.send(function(*arguments))


def _with_engine(arguments, then, prepare):
    import sglang

    # Each of the engine's processes would import SGLang anew. The server's test lets them.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    if prepare:
        prepare()
    engine = sglang.Engine(**arguments)
    try:
        return then(engine)
    finally:
        engine.shutdown()
