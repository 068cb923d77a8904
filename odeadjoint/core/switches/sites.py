"""Places in the user's code, by which an operator is recognized from one call of `f` to the next."""

import functools
import linecache
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple


class Site(NamedTuple):
    """An expression in the user's code. `offset` is that of its first instruction after those for its operands."""

    code: CodeType
    offset: int
    line: int

    @property
    def source(self) -> str:
        """The text of the line, or "" if it is not available."""
        return linecache.getline(self.code.co_filename, self.line).strip()

    def __str__(self) -> str:
        place = f"{os.path.basename(self.code.co_filename)}:{self.line}"
        return f"{place} (`{self.source}`)" if self.source else place


def user_site() -> Site | None:
    """Where the innermost frame outside PyTorch and this package is."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_library(frame):
        frame = frame.f_back
    return frame and Site(frame.f_code, _stable_offset(frame.f_code, frame.f_lasti), frame.f_lineno)


def is_validating() -> bool:
    """Whether the running operator was called by an `assert` line, or by `torch.distributions`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_library(frame):
        if frame.f_globals["__name__"].startswith("torch.distributions."):
            return True
        frame = frame.f_back
    site = user_site()
    return site is not None and site.source.startswith(("assert ", "assert("))


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "odeadjoint")


@functools.lru_cache(maxsize=4096)
def _stable_offset(code: CodeType, offset: int) -> int:
    """Undo specialization, which moves a call to a neighbouring instruction with the same source position."""
    positions, index = list(code.co_positions()), offset // 2
    while index and positions[index - 1] == positions[index]:
        index -= 1
    return 2 * index
