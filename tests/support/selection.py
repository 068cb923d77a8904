"""Which tests apply on this machine, and which combinations of a test's parameters are left to the slow run."""

import zlib
from collections import Counter, defaultdict

import odeadjoint as oa
from support import emulated_mps

RIGS = (
    "rig",
    "fused",
    "any_target",
    "eager",
    "mps",
    "graph",
    "native",
    "auto",
)  # the fixtures that choose a device and an engine


def parameters_of(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def rig_of(item):
    """A name such as "cpu-eager", or an empty one."""
    return next((value for name, value in parameters_of(item).items() if name in RIGS and "-" in str(value)), "")


def applies(item, absent_devices):
    """Whether the test's device is present, and its engine is meant to run it."""
    if any(map(item.get_closest_marker, absent_devices)):
        return False
    engine, adjoint = rig_of(item).partition("-")[2], parameters_of(item).get("adjoint", "checkpoint")
    if engine == "fused" and "rig" in parameters_of(item):
        is_discrete = adjoint == "checkpoint" or isinstance(adjoint, oa.Checkpoint)
        return is_discrete and not item.get_closest_marker("unfused")
    return not (engine == "graph" and adjoint == "direct")


def choices(item):
    """What `item` took from each list of parameters. Names that are parametrised together are one choice."""
    values = parameters_of(item)
    lists = [mark.args[0] for mark in item.iter_markers("parametrize")]
    lists = [[name.strip() for name in names.split(",")] if isinstance(names, str) else names for names in lists]
    lists += [[name] for name in values if not any(name in names for names in lists)]
    return {tuple((name, id(values[name])) for name in names) for names in lists}


def covering(items):
    """A few of one test's `items`, in which each choice still occurs. Choices take turns, so that none dominates."""
    left, uses, picked = {item: choices(item) for item in items}, Counter(), []

    def novelty(item):
        return sum(not uses[choice] for choice in left[item]), -sum(uses[choice] for choice in left[item])

    while left and (not picked or novelty(max(left, key=novelty))[0]):
        picked.append(best := max(left, key=novelty))
        uses.update(left.pop(best))
    return picked


def redundant(items):
    """What a quick run can leave out, and still give each test every value of each parameter on every device."""
    groups = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            groups[item.path, item.originalname, rig_of(item).partition("-")[0]].append(item)
    return [item for group in groups.values() for item in {*group} - {*enough_of(group)}]


def enough_of(items):
    """Emulation is many times slower. There a test that is not written for MPS gets one case, which its name picks."""
    if emulated_mps.installed() and "mps" not in parameters_of(items[0]):
        return [items[zlib.crc32(items[0].originalname.encode()) % len(items)]]
    return covering(items)
