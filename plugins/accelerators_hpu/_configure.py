"""`configure`: the options that only Gaudi has."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping

from accelerators import ArgumentError

BF16_LIST = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"
FP32_LIST = "PT_HPU_AUTOCAST_FP32_OPS_LIST"

# The default bfloat16 list of release 1.19.
_DEFAULT_BF16 = """
    addbmm addmm baddbmm batch_norm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dot
    dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear log_softmax matmul mean mm mul mv
    scaled_dot_product_attention softmax
"""
_READ_ONCE = "habana_frameworks.torch reads its operator lists once, when it is imported, and that has happened"


def configure(
    *,
    bf16_ops: Iterable[str] | str | os.PathLike[str] | None = None,
    fp32_ops: Iterable[str] | str | os.PathLike[str] | None = None,
) -> None:
    """Choose the operators that autocast runs in bfloat16 and in float32 on Gaudi. Call it before importing torch.

    Args:
        bf16_ops: Operator names, or the path of a file of them, to replace the vendor's bfloat16 list. With None,
            that list only loses the names in `fp32_ops`, since it would otherwise take precedence.
        fp32_ops: The same for the float32 list. None leaves it alone.

    Raises:
        ArgumentError: A list is malformed, the two overlap, or the vendor has read its lists already. Nothing is
            changed then.
    """
    from accelerators_hpu._op_lists import as_vendor_sees, publish, read_file, read_names

    wanted = {}
    for variable, origin, ops in ((BF16_LIST, "bf16_ops", bf16_ops), (FP32_LIST, "fp32_ops", fp32_ops)):
        if isinstance(ops, str | os.PathLike):
            wanted[variable] = read_file(ops, origin)
            if not wanted[variable]:
                raise ArgumentError(f"{ops} names no operator. Fill it in, or pass {origin}=[] to cast none.")
        elif ops is not None:
            wanted[variable] = read_names(ops, origin)
    if not wanted:
        return
    lists = {name: read_file(os.environ[name], name) for name in _named(os.environ) if name not in wanted} | wanted
    fp32, default = lists.get(FP32_LIST, []), _DEFAULT_BF16.split()
    if both := [name for name in lists.get(BF16_LIST, []) if name in fp32]:
        raise ArgumentError(
            f"Both the bfloat16 and the float32 list would have {', '.join(both)}, and Gaudi would ignore the second. "
            "Pass bf16_ops and fp32_ops with no name in common."
        )
    if BF16_LIST not in lists and set(default) & set(fp32):
        wanted[BF16_LIST] = [name for name in default if name not in fp32]
    changed = {name: ops for name, ops in wanted.items() if as_vendor_sees(os.environ.get(name, "")) != set(ops)}
    if changed and _bridge_is_loaded():
        raise ArgumentError(
            f"It is too late to configure autocast: {_READ_ONCE}. Call accelerators_hpu.configure() before importing "
            "torch or anything that imports it, since torch can load the bridge by itself."
        )
    os.environ.update({variable: publish(ops) for variable, ops in changed.items()})


def tidied_op_lists(env: Mapping[str, str]) -> dict[str, str]:
    """Variables that point the vendor at cleaned copies of the user's lists, where it would misread the originals."""
    from accelerators_hpu._op_lists import as_vendor_sees, publish, read_file

    tidied = {}
    for variable in _named(env):
        names, seen = read_file(env[variable], variable), as_vendor_sees(env[variable]) or set()
        if overlooked := [name for name in names if name not in seen]:
            if _bridge_is_loaded():
                raise ArgumentError(
                    f"Gaudi overlooked {overlooked[0]} in {env[variable]} ({variable}), and {_READ_ONCE}. Save it as "
                    "bare names, one a line, with LF endings, or pass it to accelerators_hpu.configure() first."
                )
            tidied[variable] = publish(names)
    return tidied


def _named(env: Mapping[str, str]) -> list[str]:
    return [variable for variable in (BF16_LIST, FP32_LIST) if env.get(variable)]


def _bridge_is_loaded() -> bool:
    return "habana_frameworks.torch" in sys.modules
