"""Finding the switches of one solve's `f`, and calling it with them held."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.discovery import Watcher
from odeadjoint.core.frame import Function
from odeadjoint.core.host import upload
from odeadjoint.core.switches.finding import Findings, find_switches
from odeadjoint.core.switches.holding import HeldCall, MovingStops
from odeadjoint.core.switches.hybrid import Hybrid
from odeadjoint.core.switches.roles import Roles
from odeadjoint.core.switches.sites import Site
from odeadjoint.core.switches.table import Switches
from odeadjoint.core.switches.trials import pieces_meet, rows_are_apart

_MOST_KINKS = 16  # in a row. More cross so often that shorter steps cost less than holding them.


class SwitchOptions(NamedTuple):
    """What a solve does about switches."""

    finds: bool = True  # whether to look for them in `f`
    refusal: str = ""  # why they cannot be held, with the remedy, if so
    stops: MovingStops | None = None
    hybrid: Hybrid | None = None
    holds_knots: bool = False  # whether steps end at the knots of signals, even if there is a `refusal`

    @property
    def key(self) -> Hashable:
        """What a compiled field depends on, beyond its trace."""
        hybrid = self.hybrid and (
            self.hybrid.jumps is None,
            self.hybrid.event is None,
            self.hybrid.shifts_maps,
            self.hybrid.has_sensitivities,
        )
        return self.finds, self.refusal, self.holds_knots, hybrid


NO_SWITCHES = SwitchOptions(finds=False)


class SwitchWatch:
    """`table` is None until a switch has been found. Its slots are further columns of the time that a solver passes."""

    def __init__(self, options: SwitchOptions) -> None:
        self.options = options
        self.is_surveying = False  # whether calls only assign slots
        self.times: Tensor | None = None  # the start and a later time, at which `f` may be tried
        self.forget()

    def forget(self) -> None:
        self.table: Switches | None = None
        self.has_kinks = self.has_looked = False
        self.interpolates = False  # whether some of the kinks are the knots of a table in time

    @property
    def slots(self) -> int:
        return self.table.count if self.table else 0

    @property
    def roles(self) -> Roles:
        return self.table.roles if self.table else Roles()

    def recall(self, table: Switches | None, has_kinks: bool, interpolates: bool) -> None:
        """Take what an earlier solve found. Unless switches are held, a trace can afford to look again."""
        self.table, self.has_kinks, self.interpolates = table and table.copy(), has_kinks, interpolates
        self.has_looked = self.slots > 0

    def widened(self, t: Tensor) -> Tensor:
        """`t` with every level free. If there is a map, the call asks for that too."""
        wide = torch.cat([t, t.new_full((len(t), self.slots), torch.nan)], dim=1) if self.slots else t
        return torch.cat([wide, wide[:1]]) if self.roles.has_map else wide

    def look(self, watcher: Watcher, t: Tensor, y: Tensor, slope: Tensor, f: Function) -> None:
        """Learn from the first watched call. If it has switches to hold, further calls of `f` assign their slots."""
        if self.has_looked:
            return
        self.has_looked, self.has_kinks, (finds, _, stops, hybrid, _) = True, watcher.has_kinks, self.options
        findings = find_switches(watcher, t, [y], [slope]) if finds else None
        self.has_kinks |= findings.has_kinks if findings else watcher.may_switch
        if not (stops or (hybrid and (hybrid.jumps or hybrid.event)) or (findings and findings.switches)):
            self.table = None
            return
        self._assign(findings, f, t, y)
        if findings and (sites := self._interpolated(f, y)):
            self.has_kinks = self.interpolates = True
            kept = tuple(x for x in findings.switches if x.site not in sites)
            self._assign(findings._replace(switches=kept, continuous=findings.continuous | sites), f, t, y)

    def _assign(self, findings: Findings | None, f: Function, t: Tensor, y: Tensor) -> None:
        self.table = Switches(self.options.refusal, self.options.holds_knots)
        if findings:
            self.table.learn(findings, set())
        may_have_knots = findings and any(x.operator == "searchsorted" for x in findings.switches)
        if self.options.hybrid or not self.options.refusal or (self.options.holds_knots and may_have_knots):
            self.survey(f, t, y)

    def _interpolated(self, f: Function, y: Tensor) -> set[Site]:
        """The sites that only look up the pieces of a continuous function of time. Ending steps there gains little."""
        if self.table is None or self.times is None or not (tables := self.table.tables()):
            return set()
        is_table = np.zeros(self.slots, dtype=bool)
        for slots in itertools.chain(*tables.values()):
            is_table[slots] = True
        self.table.is_frozen = True
        meet = pieces_meet(partial(_read, f), upload(is_table, y), self.times, y)
        self.table.is_frozen = False
        return set(tables) if meet else set()

    def hold_kinks(self, f: Function, t: Tensor, y: Tensor) -> bool:
        """Give slots to the kinks of `f` too, if there are only a few. Steps that were taken without stay valid."""
        before = self.table
        if not self.options.finds or self.options.refusal or (before and before.holds_kinks):
            return before is not None and before.holds_kinks
        self.table, slots = before.copy() if before else Switches("", self.options.holds_knots), self.slots
        self.table.holds_kinks = True
        self.survey(f, t, y)
        self.table.is_frozen = True
        if not 0 < self.slots - slots <= _MOST_KINKS:
            self.table = before
        return self.table is not before

    def survey(self, f: Function, t: Tensor, y: Tensor) -> None:
        """Assign slots to the switches that a call of `f` meets."""
        assert self.table is not None
        self.is_surveying = True
        try:
            f(t, y)
            while self.table.unconfirmed and not rows_are_apart(partial(_read, f), self.table, t, y):
                pass
        finally:
            self.is_surveying = False

    def held(self, call: Callable[[Switches], HeldCall], t: Tensor, leaves: Sequence[Tensor]) -> HeldCall:
        """The result of `call`, which is made again if a branch of `f` has brought new sites to light."""
        assert self.table is not None
        found = call(self.table)
        if found.unknown and self.options.finds and not (self.table.is_frozen or self.table.holds_kinks):
            with Watcher() as watcher:
                found = call(self.table)
            self.table.learn(find_switches(watcher, t, leaves, found.slopes), found.unknown)
            self.has_kinks |= watcher.has_kinks
            found = call(self.table)
        self.table.settle(is_solving=not self.is_surveying)
        return found


def _read(f: Function, t: Tensor, y: Tensor, levels: Tensor) -> tuple[Tensor, ...]:
    result = f(torch.cat([t, levels], dim=1), y).detach()
    return result.split([y.shape[1], levels.shape[1], levels.shape[1]], dim=1)
