"""The kernels of common models, written in Wave. Only these functions are public, not the modules."""

from .attention import paged_attention, scaled_dot_product_attention, varlen_attention
from .convolution import conv2d
from .losses import cross_entropy
from .normalization import layer_norm, log_softmax, rms_norm, softmax
from .pointwise import rope, swiglu
from .products import grouped_matmul, int4_linear, linear, matmul, quantized_matmul
from .sequences import cumsum, embedding, topk

__all__ = [
    "conv2d", "cross_entropy", "cumsum", "embedding", "grouped_matmul", "int4_linear", "layer_norm", "linear",
    "log_softmax", "matmul", "paged_attention", "quantized_matmul", "rms_norm", "rope",
    "scaled_dot_product_attention", "softmax", "swiglu", "topk", "varlen_attention",
]  # fmt: skip
