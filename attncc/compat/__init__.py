"""Other libraries' attention functions, with their signatures and conventions. What is not supported raises."""

from attncc.compat import flash_attn_interface
from attncc.compat.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from attncc.compat.pytorch import flex_attention, scaled_dot_product_attention
from attncc.compat.varlen import varlen_attn, varlen_attn_out

__all__ = [
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "scaled_dot_product_attention",
    "varlen_attn",
    "varlen_attn_out",
]
