"""Other libraries' attention functions, with their signatures and conventions. What is not supported raises."""

from attncc.compat.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attncc.compat.pytorch import flex_attention, scaled_dot_product_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "scaled_dot_product_attention",
]
