"""Lets `from_pretrained` keep a gpt-oss checkpoint's experts in MXFP4, as they are stored."""

from typing import Any

from transformers.quantizers import HfQuantizer, auto
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from hfaccel.quantization.damage import check_undamaged
from hfaccel.quantization.dtensor import is_dtensor
from hfaccel.quantization.mxfp4_experts import FORMAT, Mxfp4Experts, pack_experts


class PackedMxfp4Quantizer(HfQuantizer):
    is_trainable = False

    def __new__(cls, quantization_config: Any = None, **kwargs: Any) -> Any:
        """Leave dequantising, and quantising a bf16 checkpoint, to transformers."""
        # `copy` and `pickle` pass no arguments.
        is_stocks = quantization_config is not None and quantization_config.dequantize
        if is_stocks or not kwargs.get("pre_quantized", True):
            return Mxfp4HfQuantizer(quantization_config, **kwargs)
        return super().__new__(cls)

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        pack_experts(model)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """Check the loaded shapes, which transformers leaves to a quantizer."""
        for module in model.modules():
            if isinstance(module, Mxfp4Experts) and any(map(is_dtensor, module.parameters())):
                raise ValueError("mxfp4 does not work under tensor or expert parallelism")
        check_undamaged(model)
        return model


def register_mxfp4() -> None:
    """Make `from_pretrained` keep gpt-oss's experts packed, in this whole process.

    `Mxfp4Config(dequantize=True)` still loads them in bf16.
    """
    auto.AUTO_QUANTIZER_MAPPING[FORMAT] = PackedMxfp4Quantizer
