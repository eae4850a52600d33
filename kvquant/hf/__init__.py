"""transformers' `generate` and `forward` on the fused kernels: pass `make_cache(model)` as `past_key_values`."""

from kvquant.model.config_files import require_transformers

require_transformers()

from kvquant.hf.cache import QuantCache
from kvquant.hf.making import make_cache
from kvquant.hf.saving import load_cache, save_cache

__all__ = ["QuantCache", "load_cache", "make_cache", "save_cache"]
