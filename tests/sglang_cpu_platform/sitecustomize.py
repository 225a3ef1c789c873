"""SGLang imports torchvision, whose CUDA build finds none of its ops beside a torch for the CPU."""

import sys


class DeclareTorchvisionsOps:
    """An import hook that finds no module. It only acts just before torchvision is imported."""

    def find_spec(self, name, path=None, target=None):
        if name == "torchvision._meta_registrations":
            import torch

            for op in "nms", "qnms":
                if not hasattr(torch.ops.torchvision, op):
                    schema = "(Tensor boxes, Tensor scores, float iou) -> Tensor"
                    torch.library.define(f"torchvision::{op}", schema)


sys.meta_path.insert(0, DeclareTorchvisionsOps())
