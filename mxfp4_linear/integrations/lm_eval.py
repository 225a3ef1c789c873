"""lm-evaluation-harness's own command line, with one more model: `--model mxfp4_linear`.

    python -m mxfp4_linear.integrations.lm_eval --model mxfp4_linear --model_args pretrained=MODEL

The harness finds no plugins by itself. This model is its `hf`, with `MXFP4LinearConfig`'s options
as further arguments.
"""

from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from mxfp4_linear.integrations.transformers import MXFP4LinearConfig


@register_model("mxfp4_linear")
class MXFP4LM(HFLM):
    def __init__(self, pretrained: str, **arguments: Any) -> None:
        ours = arguments.keys() & {"activations", "rule", "transform", "ignore"}
        self._request = MXFP4LinearConfig(**{key: arguments.pop(key) for key in ours})
        super().__init__(pretrained, **arguments)

    def _get_config(self, *arguments: Any, **options: Any) -> None:
        super()._get_config(*arguments, **options)
        self._config.quantization_config = self._request  # which the harness then passes on


if __name__ == "__main__":
    cli_evaluate()
