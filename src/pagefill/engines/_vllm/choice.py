"""Three backends under vLLM's one name for outside ones.

For each kind of layer, vLLM looks `Backend` up, has it validate the layer, and looks it up again for the
class to use. So the first answer is a class that only chooses, and the second is its choice.
"""

from typing import Any

from pagefill.engines._vllm.backend import PagefillBackend

_chosen: list[Any] = []


class _Chooser(PagefillBackend):
    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return __name__, "Backend"

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        backend: Any = PagefillBackend
        if layer["use_mla"]:
            from pagefill.engines._vllm import mla, sparse_mla

            backend = sparse_mla.SparseBackend if layer["use_sparse"] else mla.LatentBackend
        reasons: list[str] = backend.validate_configuration(**layer)
        _chosen[:] = [] if reasons else [backend]
        return reasons


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(name)
    return _chosen.pop() if _chosen else _Chooser
