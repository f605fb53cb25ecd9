"""Chooses the backend, the path and the kernel for a call, from what the host knows."""

import functools
from typing import NamedTuple

from pagefill import backends
from pagefill.backends.base import Kernel
from pagefill.errors import PagefillError
from pagefill.problem import Problem
from pagefill.table import Table


class Setting:
    """What like layers have in common, over all batches. Equal ones are one object, and so hash quickly."""

    def __init__(self, problem: Problem, backend: str, path: str, latent: bool) -> None:
        self.problem = problem
        self.path = path
        self.latent = latent
        """Whether V is the leading channels of K."""
        self.backend, self.why_backend = backends.choose(backend, problem.device)

    @functools.cached_property
    def direct(self) -> Kernel:
        return backends.load(self.backend).kernel_for(self.problem, self.problem)


setting_for = functools.lru_cache(maxsize=1024)(Setting)


class Choice(NamedTuple):
    path: str
    why: str
    kernel: Kernel


def choose(setting: Setting, table: Table, tokens: int) -> Choice:
    if setting.path == "gather":
        raise PagefillError("path is 'gather', which is not built yet; expected 'auto' or 'direct'")
    return Choice("direct", "pages are read in place", setting.direct)
