"""What Triton's interpreter needs in order to run the kernels."""

from __future__ import annotations

from typing import Any

import triton


def repair() -> None:
    """Triton 3.6 turns a loop bound into an int in a way that numpy 2.4 removed."""
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
