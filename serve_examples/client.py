"""Asks a running server one question and streams its answer. Run by the tests.

python serve_examples/client.py "What is the capital of France?"
"""

import argparse
import os
import sys

import openai  # comes with vLLM and with SGLang

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
parser.add_argument("--max-tokens", type=int, default=256)
arguments = parser.parse_args()

client = openai.OpenAI(base_url=arguments.url, api_key=os.environ.get("VLLM_API_KEY", "none"))
try:
    for chunk in client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": arguments.prompt}],
        max_tokens=arguments.max_tokens,
        temperature=0,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
except openai.APIError as error:
    sys.exit(f"No answer from {arguments.url}: {error}")
print()
