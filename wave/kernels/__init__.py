"""The kernels of common models, written in Wave. Only these names are public, not the modules."""

from .acceleration import accelerate
from .attention import scaled_dot_product_attention
from .convolution import conv2d
from .delta_rule import gated_delta_rule
from .experts import mixture_of_experts
from .layers import linear
from .losses import cross_entropy
from .normalization import layer_norm, rms_norm
from .optimizers import AdamW, adamw
from .packed_attention import varlen_attention
from .pages import paged_attention
from .pointwise import rope, swiglu
from .products import grouped_matmul, int4_linear, matmul, mxfp4_linear, quantized_matmul
from .randomness import dropout
from .sampling import sample
from .scaled import scaled_mm
from .selective_scans import selective_scan
from .sequences import cumsum, embedding, topk
from .softmaxes import log_softmax, softmax
from .sorting import argsort, sort

__all__ = [
    "AdamW", "accelerate", "adamw", "argsort", "conv2d", "cross_entropy", "cumsum", "dropout", "embedding",
    "gated_delta_rule", "grouped_matmul", "int4_linear", "layer_norm", "linear", "log_softmax", "matmul",
    "mixture_of_experts", "mxfp4_linear", "paged_attention", "quantized_matmul", "rms_norm", "rope", "sample",
    "scaled_dot_product_attention", "scaled_mm", "selective_scan", "softmax", "sort", "swiglu", "topk",
    "varlen_attention",
]  # fmt: skip
