"""The values of `--precision`."""

from __future__ import annotations

from whale.errors import InputError
from whale.ir.records import plain_key

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")  # Keras's names
# The formats of the matrix products alone, in a model that is otherwise in mixed_bfloat16. They are for planning.
PRODUCT_FORMATS = ("fp8", "mxfp8", "nvfp4")
SPELLINGS = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def read_precision(given: object) -> str:
    """Return a policy's name, or a format of products."""
    name = SPELLINGS.get(plain_key(given), plain_key(given))
    if name not in POLICIES + PRODUCT_FORMATS:
        raise InputError(
            f"--precision {str(given)[:100]!r} is unknown. Use float32 (fp32), mixed_float16 (fp16) or "
            f"mixed_bfloat16 (bf16), or for planning {', '.join(PRODUCT_FORMATS)}."
        )
    return name


def refuse_to_run(precision: str | None) -> None:
    if precision in PRODUCT_FORMATS:
        raise InputError(
            f"--precision {precision} is for planning only: TensorFlow has no products in that format. Train with "
            "--precision bf16 under a plan made for that, or take the plan to its own stack with `whale recipe`."
        )
