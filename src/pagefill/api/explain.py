"""`explain`: how an `attention` call would run, and why."""

import inspect
from dataclasses import dataclass
from typing import Any

from pagefill.api.attention import attention
from pagefill.errors import require_flag
from pagefill.runtime.memo import checked, require_own_memory
from pagefill.runtime.path_choice import Choice, Setting, choose
from pagefill.spec.batch import Batch
from pagefill.spec.call import Cached, Queries, as_plain_tensors, check_batch, table_of
from pagefill.spec.options import Options
from pagefill.spec.sharing import why_no_sharing
from pagefill.spec.table import Table


@dataclass(frozen=True)
class Explanation:
    backend: str
    path: str
    build: str
    """The key of the kernel's build."""
    reason: str
    gather_route: str | None
    """On the gather path, "reuse" if the batch's own indices serve as they are, or else "helper"."""

    def __str__(self) -> str:
        path = self.path if self.gather_route is None else f"{self.path} ({self.gather_route} route)"
        return f"backend: {self.backend}\npath:    {path}\nbuild:   {self.build}\nreason:  {self.reason}"


def explain(q: Queries, k_cache: Cached, v_cache: Cached, batch: Batch, **keywords: Any) -> Explanation:
    """Which backend, path and kernel build `attention` would use for the same arguments, and why.

    It refuses the arguments that `attention` would, but builds, plans and runs nothing.
    """
    bound = inspect.signature(attention).bind(q, k_cache, v_cache, batch, **keywords)
    bound.apply_defaults()
    named, table = bound.kwargs, table_of(batch)
    require_flag("return_lse", named.pop("return_lse"))
    out = named.pop("out")
    first, k, v, named["q_rest"], named["cache_format"] = as_plain_tensors(q, k_cache, v_cache)
    call = checked(first, k, v, table, Options(**named), out)
    if out is not None:
        require_own_memory(call, len(first) - 1, out, first, k, v, Options(**named))
    setting = call.setting
    check_batch(table, first.shape[0], setting.problem)
    choice = choose(setting, table, first.shape[0])
    reason = f"{setting.why_backend}; {choice.why}; {_of_sharing(setting, choice, table)}"
    if setting.problem.features.mixed_precision:
        reason += f"; {_of_precision(setting, choice)}"
    route = None if choice.route is None else choice.route.name
    return Explanation(setting.backend, choice.path, choice.kernel.build, reason, route)


def _of_precision(setting: Setting, choice: Choice) -> str:
    if choice.is_mixed:
        return "mixed_precision takes the distant keys of long requests, if there are any, in 8 bits"
    why = setting.why_exact or "the batch's requests are too short to repay it"
    return f"mixed_precision does not apply, and the call is exact: {why}"


def _of_sharing(setting: Setting, choice: Choice, table: Table) -> str:
    reasons = {
        "share_prefixes=False": not table.share_prefixes,
        "the CPU does not look for them": setting.backend == "cpu",
        "the gather path copies each request's keys": choice.route is not None,
    }
    why_not = next((reason for reason, holds in reasons.items() if holds), why_no_sharing(setting.problem))
    return f"shared prefixes are not read once: {why_not}" if why_not else "shared prefixes may be read once"
