"""The SGLang quantization method `mxfp4_linear`."""

from mxfp4_linear.integrations.serving import NAME


def register() -> None:
    """SGLang's entry point. Every SGLang process calls it, whether or not the method is asked for.

    The rest of the adapter is imported by the gate, when it is.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import QUANTIZATION_CHOICES, add_quantization_method_choices

    from mxfp4_linear.integrations.sglang import gate

    if NAME not in QUANTIZATION_CHOICES:
        add_quantization_method_choices([NAME])
        HookRegistry.register(gate.TARGET, gate.verify, HookType.AROUND)
