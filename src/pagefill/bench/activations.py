"""A real model's q, K and V: their capture, their file, and their stretching to a long context."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pagefill.bench.files import write_whole
from pagefill.errors import PagefillError, refusal

TOKENS = 2048
MIN_TOKENS = 64
_MAX_BYTES = 15 * 2**19
_VERSION = 1


@dataclass(frozen=True, eq=False)
class Activations:
    """One sequence, in bf16. Each KV head, with its query heads, is from another layer."""

    model: str
    q: torch.Tensor
    """`[tokens, heads, group, D]`, scaled so that the default softmax scale is the model's."""
    k: torch.Tensor
    """`[tokens, heads, D]`"""
    v: torch.Tensor

    @property
    def geometry(self) -> tuple[int, int, int, int]:
        """Tokens, query heads for each KV head, D and Dv."""
        return len(self.q), self.q.shape[2], self.k.shape[2], self.v.shape[2]

    def positions(self, total: int) -> torch.Tensor:
        """The captured token that stands for each of `total`.

        Attention is drawn to the first tokens and to the latest. Repeating those would give each query its
        largest score many times over, so only the distant ones between them are repeated.
        """
        tokens, wanted = len(self.k), torch.arange(total)
        if total <= tokens:
            return wanted
        first, latest = tokens // 32, tokens * 5 // 8
        distant = first + (wanted - first) % (tokens - first - latest)
        return torch.cat([wanted[:first], distant[first:-latest], wanted[tokens - latest : tokens]])

    def request(self, new: int, total: int, heads: int, device: torch.device) -> list[torch.Tensor]:
        """q, K and V of one request. Its `heads` KV heads are the captured ones by turns."""
        keys = self.positions(total).to(device)
        turns = torch.arange(heads, device=device) % self.k.shape[1]
        parts = (self.q, keys[-new:]), (self.k, keys), (self.v, keys)
        return [tensor.to(device)[:, turns].flatten(1, -2)[rows] for tensor, rows in parts]

    def save(self, path: Path) -> None:
        data = io.BytesIO()
        torch.save({"version": _VERSION, **vars(self)}, data)
        write_whole("--activations", path, data.getvalue())


def load(path: Path) -> Activations:
    accepted = "a file that this version's --capture made"
    try:
        fields = torch.load(path, map_location="cpu", weights_only=True)
        version, found = fields.pop("version"), Activations(**fields)
        q, k, v = found.q, found.k, found.v
        sound = (
            version == _VERSION
            and (q.dim(), k.dim(), v.dim()) == (4, 3, 3)
            and (q[:, :, 0].shape, v.shape[:2]) == (k.shape, k.shape[:2])
            and len(q) >= MIN_TOKENS
            and all(x.dtype == torch.bfloat16 and x.numel() and x.isfinite().all() for x in (q, k, v))
        )
    except OSError as error:
        raise refusal("--activations", f"{path} ({error.strerror})", accepted) from error
    except Exception:  # unpickling raises many kinds
        sound = False
    if not sound:
        raise refusal("--activations", f"{path}, which is damaged or of another kind", accepted)
    return found


def capture(model_name: str, text: str) -> Activations:
    """Run a Hugging Face model on the start of `text`, on the CPU."""
    try:
        from transformers import AutoModel, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids[0, :TOKENS]
        if len(tokens) >= MIN_TOKENS:
            model = AutoModel.from_pretrained(model_name, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        raise PagefillError(f"--capture needs transformers and the model {model_name}: {error}") from error
    if len(tokens) < MIN_TOKENS:
        raise refusal("--capture's text", f"{len(tokens)} tokens long", f"at least {MIN_TOKENS}")
    return record(model_name, model, tokens)


def record(name: str, model: Any, tokens: torch.Tensor) -> Activations:
    """One KV head from each of as many evenly spaced layers as fit in a small file."""
    from transformers import AttentionInterface

    layers: list[list[torch.Tensor]] = []

    def attention(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **named: Any
    ) -> Any:
        head, size = len(layers) % k.shape[1], q.shape[-1]
        queries = q[0].unflatten(0, (k.shape[1], -1))[head].transpose(0, 1)
        factor = (named.get("scaling") or size**-0.5) * size**0.5
        layers.append([x.to(torch.bfloat16, copy=True) for x in (queries * factor, k[0, head], v[0, head])])
        return AttentionInterface()["sdpa"](module, q, k, v, *rest, **named)

    AttentionInterface.register("pagefill-capture", attention)
    model.set_attn_implementation("pagefill-capture")
    with torch.no_grad():
        model(tokens[None], use_cache=False)
    alike = [layer for layer in layers if [x.shape for x in layer] == [x.shape for x in layers[0]]]
    if not alike:
        raise refusal("--capture's model", name, "one that uses transformers' attention interface")
    count = min(max(_MAX_BYTES // sum(x.nbytes for x in alike[0]), 1), len(alike))
    kept = [alike[(2 * n + 1) * len(alike) // (2 * count)] for n in range(count)]
    return Activations(name, *(torch.stack(tensors, 1) for tensors in zip(*kept, strict=True)))
