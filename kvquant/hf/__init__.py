"""transformers' `generate` and `forward` on the fused kernels: pass `make_cache(model)` as `past_key_values`."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("kvquant.hf needs the transformers package: pip install 'transformers>=5.17'") from error

from kvquant.hf.cache import QuantCache
from kvquant.hf.switch import make_cache

__all__ = ["QuantCache", "make_cache"]
