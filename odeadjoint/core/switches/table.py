"""The switches of one `f`, and the slots in which a solve holds them.

A switch has a *level* for each entry of its result: zero or one for a comparison, and an integer for `floor` and its
kind. A *slot* holds one level, and has a *margin* that turns negative where the level stops being right. A comparison
takes one slot for each entry, and a staircase two, one for each edge.
"""

import copy
from collections.abc import Hashable, Sequence

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.switches.finding import Findings
from odeadjoint.core.switches.roles import Role, Roles
from odeadjoint.core.switches.sites import Site
from odeadjoint.core.vector_field import Mispredicted

MOST_SLOTS = 4096  # in a row. Each crossing takes a few steps, which all of the row's entries share.
STOPS = "stops"  # stands for the site of stops that require grad

UNSEEN = "the solver cannot hold this kind of switch. Write it with comparisons and torch.where, in plain Python"
TOO_WIDE = f"it has over {MOST_SLOTS:,} entries that share their steps. Use per_sample=True, or smooth it"
NESTED = "it lies inside a checkpoint or a torch.func transform within f. Move it out of there"
NO_ROWS = "its operands have no batch dimension. Give them the batch as dimension 0"


class Switches:
    """What is known of the switches of `f`. It grows as Python branches bring new ones to light.

    Args:
        refusal: Why none can be held, with the remedy, if so.
        holds_knots: Whether steps end at the knots of signals, which needs no search.
    """

    def __init__(self, refusal: str, holds_knots: bool) -> None:
        self._holds_knots, self._signals = holds_knots, set[Site]()
        self.count = 0  # of slots in a row. Those that a call leaves unused stay free.
        self.roles = Roles()
        self._settled_roles = self.roles
        self._reserved: dict[Hashable, slice] = {}
        self.eps = 0.0  # of the coarsest operand
        self.needs_terms = False  # whether any crossing can move, so that the gradient needs a term for it
        self.found: dict[Site, bool] = {}  # whether each switch needs terms
        self.ignored: set[Site | None] = {None}  # at which `f` is continuous, or nothing varies
        self._refusal = refusal
        self._slots: dict[Hashable, tuple[Site | str, slice]] = {}
        self.refusals: dict[Site, str] = {}  # why a switch is not held, with the remedy
        self._used = 0
        self._staircases: list[tuple[Site | str, slice]] = []
        self._wrong_axes: dict[Hashable, int] = {}  # how many dimensions of the batch's length are not the batch
        self.unconfirmed: set[Hashable] = set()  # calls with several such dimensions, whose choice needs a trial
        self.is_frozen = self.holds_kinks = False

    def copy(self) -> "Switches":
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(x) for name, x in vars(self).items()}, is_frozen=False)
        return twin

    def learn(self, findings: Findings, seen: set[Site]) -> None:
        """Take in the `findings` of one call. The other sites that it has `seen` need no holding."""
        for switch in findings.switches:
            if switch.site not in self.ignored:
                self.found[switch.site] = self.found.get(switch.site, False) or switch.needs_term
                if switch.operator != "int" and switch.site not in self.held():  # "int" may be any read of a value
                    self.refusals.setdefault(switch.site, self._refusal or UNSEEN)
        self.ignored |= (seen | findings.continuous) - set(self.found)

    def holds(self, site: Site, is_kink: bool) -> bool:
        """A surrogate gradient is among the ignored sites, and must not get a crossing's term as well."""
        return not self._refusal and (site in self.found or (self.holds_kinks and (is_kink or not self.needs_terms)))

    @property
    def holds_switches(self) -> bool:
        return bool(self._slots)

    def reserve(self, key: Hashable, roles: Sequence[Role]) -> slice | None:
        """The slots of the call `key`, which have these `roles`. New ones are good only after `settle`."""
        if (key := (key, len(roles))) not in self._reserved and not self.is_frozen:
            self._reserved[key] = slice(self._used, self._used + len(roles))
            self.roles = Roles([*self.roles, *[Role.SWITCH] * (self._used - len(self.roles)), *roles])
            self._used += len(roles)
        return self._reserved.get(key)

    def note_signal(self, site: Site, is_timed: bool) -> bool:
        """Note that a `Signal` is read at `site`. Returns whether steps will aim at its knots."""
        self._signals.add(site)
        if not (is_timed and self._holds_knots):
            return False
        self.found.pop(site, None)
        self.refusals.pop(site, None)
        self.ignored.add(site)
        return True

    def axis(self, site: Site | str, key: Hashable, candidates: list[int]) -> int | None:
        """Which of these dimensions of the operand in the call `key` is the batch, if any is."""
        if (wrong := self._wrong_axes.get(key, 0)) >= len(candidates):
            self.refuse(site, NO_ROWS)
            return None
        if len(candidates) > 1 and key not in self._slots:
            self.unconfirmed.add(key)
        return candidates[wrong]

    def confirm_axes(self, leaks: list[bool]) -> bool:
        """Take in which slots show one row's change in others. Returns whether none of those in doubt does."""
        self.unconfirmed = {key for key in self.unconfirmed if key in self._slots and any(leaks[self._slots[key][1]])}
        for key in self.unconfirmed:
            self._wrong_axes[key] = self._wrong_axes.get(key, 0) + 1
        return not self.unconfirmed

    def tables(self) -> dict[Site, list[slice]]:
        """The slots of each staircase in time alone, but for those of signals, which steps must not pass over."""
        found: dict[Site, list[slice]] = {}
        for site, slots in self._staircases:
            if isinstance(site, Site) and self.found.get(site) is False and site not in self._signals:
                found.setdefault(site, []).append(slots)
        return found

    def slots(self, site: Site | str, key: Hashable, width: int, is_staircase: bool) -> slice | None:
        """Where the call `key` at `site` is held, if it is. New slots are good only after `settle`."""
        if (known := self._slots.get(key)) is None and not self.is_frozen:
            if self._used + width > MOST_SLOTS:
                self.refuse(site, TOO_WIDE)
                return None
            known = self._slots[key] = site, slice(self._used, self._used + width)
            self._used += width
            self._staircases += [known] * is_staircase
            if self.refusals.get(site) == UNSEEN:  # type: ignore[arg-type]
                del self.refusals[site]  # type: ignore[arg-type]
        return known[1] if known else None

    def refuse(self, site: Site | str, reason: str) -> None:
        if isinstance(site, str):
            raise ValueError(f"stops that require grad cannot be used here: {reason}.")
        self.refusals[site] = reason

    def settle(self, is_solving: bool) -> None:
        """Make room for all slots. If steps have been taken with less, the solve must start again."""
        needs_terms = any(self.found.get(site, site == STOPS) for site, _ in self._slots.values())  # type: ignore[arg-type]
        if self._used > self.count or needs_terms > self.needs_terms or self.roles != self._settled_roles:
            self.count, self.needs_terms = max(self.count, self._used * (1 + is_solving)), needs_terms
            self._settled_roles = self.roles
            if is_solving:
                raise Mispredicted

    def site_of(self, slot: int) -> Site | str:
        return next(site for site, slots in self._slots.values() if slots.start <= slot < slots.stop)

    def held(self) -> list[Site]:
        return [site for site in self.found if any(site == x for x, _ in self._slots.values())]

    def warn(self, is_differentiable: bool) -> None:
        """Of each switch that needs a term, and is not held."""
        for site, reason in self.refusals.items() if is_differentiable else ():
            if self.found.get(site):
                warn_accuracy(
                    f"the gradient leaves out that the switch at {site} can move, because {reason}. "
                    "switches=False accepts autograd's view."
                )
