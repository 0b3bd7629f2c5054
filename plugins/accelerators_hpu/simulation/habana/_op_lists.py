"""The operators that autocast casts: hpu_ops/autocast_helpers.h and hpu_ops/backend/autocast_helpers.cpp."""

from __future__ import annotations

import logging
import os

NORMS = ("layer_norm", "group_norm", "instance_norm", "batch_norm")
"""On the lower-precision list, these have only their input cast."""

_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_PRODUCTS = "addmm addbmm baddbmm bmm dot linear matmul mm mul mv scaled_dot_product_attention"
_OTHER_LOWER = "dropout feature_dropout leaky_relu mean softmax log_softmax"
_LOSSES = """
    cosine_embedding cross_entropy hinge_embedding huber l1 margin_ranking mse multi_margin multilabel_margin nll
    poisson_nll smooth_l1 soft_margin triplet_margin
"""
_OTHER_FLOAT32 = """
    acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_similarity
    dist div divide embedding embedding_bag erfinv exp expm1 kl_div log log10 log1p log2 logsumexp pdist pow reciprocal
    renorm rsqrt sinh softplus tan topk truediv true_divide
"""


def lower_precision() -> list[str]:
    default = [*NORMS, *_CONVOLUTIONS, *_PRODUCTS.split(), *_OTHER_LOWER.split()]
    return _load("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", default)


def float32() -> list[str]:
    default = [*(f"{name}_loss" for name in _LOSSES.split()), *_OTHER_FLOAT32.split()]
    return _load("PT_HPU_AUTOCAST_FP32_OPS_LIST", default)


def _load(variable: str, default: list[str]) -> list[str]:
    """`load_list`: a file replaces the default, and its lines are taken as they are."""
    if variable not in os.environ:
        return default
    try:
        with open(os.environ[variable], "rb") as file:
            return file.read().decode("latin-1").split("\n")
    except OSError:
        logging.getLogger(__name__).warning("Cannot open %s, so autocast keeps its default list", os.environ[variable])
        return default
