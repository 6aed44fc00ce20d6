"""Small floats: fp8 as Qwen and DeepSeek ship it, MXFP4 as gpt-oss does, and ModelOpt's.

fp8         weight E4M3 [N, K]; weight_scale_inv for each block, or weight_scale for the layer
mxfp4       NAME_blocks uint8 [experts, N, K / 32, 16]; NAME_scales E8M0 [experts, N, K / 32]
modelopt    weight uint8 [N, K / 2]; weight_scale E4M3 [N, K / 16]; weight_scale_2. Or fp8's
"""

import torch

from fxweld.checks import DTYPES
from fxweld.formats import quantized
from fxweld.formats.quantized import BY_CHANNEL
from fxweld.operands import Quantized
from fxweld.weights.checkpoints import fields
from fxweld.weights.checkpoints.fields import StoredLayer
from fxweld.weights.checkpoints.files import Tensors
from fxweld.weights.checkpoints.settings import Merged


class Fp8:
    def __init__(self, settings: Merged) -> None:
        self.settings = settings
        settings.get("fmt", ("e4m3",), None)
        self.block = settings.get("weight_block_size", list, None)
        is_pair = self.block and [type(size) for size in self.block] == [int, int]
        if self.block is not None and not (is_pair and min(self.block) > 0):
            settings.fail("weight_block_size", f"is {self.block}, and must be two sizes")

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition(".")
        holds_codes = part == "weight" and tensors.stored_dtype(name) == "F8_E4M3"
        return layer if holds_codes or part in ("weight_scale", "weight_scale_inv") else None

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized:
        n, k = layer.out_features, layer.in_features
        codes = tensors.take(f"{layer.name}.weight", [torch.float8_e4m3fn], (n, k))
        # Both names hold the factor by which the codes are multiplied.
        name = f"{layer.name}.weight_scale"
        name = name if name in tensors else f"{name}_inv"
        rows, group, shapes = n, BY_CHANNEL, [(), (1,), (1, 1)]
        if self.block:
            rows = min(self.block[0], n)
            group = fields.group_of(self.settings, "weight_block_size", self.block[1], layer)
            shapes = [(-(-n // rows), quantized.group_count(k, group))]
        elif tensors.shapes.get(name) in ((n,), (n, 1)):
            rows, shapes = 1, [tensors.shapes[name]]
        scales = tensors.take(name, (*DTYPES, torch.float8_e8m0fnu), *shapes).float()
        if not scales.isfinite().all():
            tensors.fail(name, "is not finite")
        scales = fields.by_channel(scales.reshape(-(-n // rows), -1), rows, layer)
        return fields.assemble(codes.view(torch.uint8), scales, None, "fp8", group)


class ModelOpt(Fp8):
    def __init__(self, settings: Merged) -> None:
        super().__init__(settings)
        settings.get("quant_algo", ("nvfp4", "w4a16_nvfp4", "fp8", "mixed_precision"))

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized:
        if (name := f"{layer.name}.weight_scale_2") not in tensors:
            return super().read(layer, tensors)
        scale = tensors.take_scales(name, (), (1,))
        return fields.take_fp4(tensors, layer, "nvfp4", "weight", scale)


class Mxfp4:
    def __init__(self, settings: Merged) -> None:
        """It has no settings."""

    def layer_of(self, name: str, tensors: Tensors) -> str | None:
        layer, _, part = name.rpartition("_")
        return layer if part in ("blocks", "scales") else None

    def read(self, layer: StoredLayer, tensors: Tensors) -> Quantized:
        name, n = layer.name, layer.out_features
        experts = max((*tensors.shapes.get(f"{name}_blocks", ()), 1)[0], 1)
        shape = experts, n // experts, layer.in_features // 32
        blocks = tensors.take(f"{name}_blocks", [torch.uint8], (*shape, 16))
        factors = fields.take_factors(tensors, f"{name}_scales", torch.float8_e8m0fnu, shape)
        if 2 * blocks.numel() != n * layer.in_features:
            tensors.fail(f"{name}_blocks", f"must hold {n} rows of {layer.in_features} codes")
        return fields.fp4("mxfp4", blocks.reshape(n, -1), factors.reshape(n, -1))
