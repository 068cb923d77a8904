"""Which tests a CPU runs without `--exhaustive`."""

import re
from collections import Counter, defaultdict

import odeadjoint as oa

CORE_TESTS = ("test_a_linear_system", "test_logistic", "test_each_row_has", "test_from_two_threads")
SLOW_FILES = ("test_refinement", "test_events")  # where a CPU leaves out the slowest adjoint by default
RANDOM_FIELDS = 6  # for each of a CPU's fused targets
# Inputs on which solvers go wrong. The fused engine must run these, and on a CPU it runs no others by default.
HARD_CASES = (
    *("test_a_linear_system", "test_a_closure", "test_a_tensor_and_another", "test_a_value_rebound_between_chained"),
    *(
        "test_functional_call",
        "test_logistic_growth_which",
        "test_diffusion",
        "test_f_may_call_autograd",
        "test_output_times_",
    ),
    *("test_an_oscillator_at_rest", "test_a_tensor_changed_in_place", "test_second_derivatives_are_right"),
    *("test_a_late_start", "test_a_field_that_ends_with", "test_nan_in_a_trial_step", "test_stops_put_f"),
    *("test_every_kind_of_time_grid", "test_each_row_has_its_own", "test_failed_rows_leave"),
    *("test_blow_up", "test_stiffness_is_named", "test_a_wrong_result", "test_a_failed_row", "test_a_row_that_fails"),
    *("test_one_row_at_rest", "test_a_parameter_at_zero_that", "test_a_tape_that_outgrows", "test_from_two_threads"),
)
# Patterns for the cases that take longest. Most have a shorter sibling that still runs.
LONG_CASES = (
    *("classic_problems.*(van_der_pol|hires)", "a_fast_transition_under_(plain|a_forcing)", "long_steps.*all at rest"),
    *("a_heat_equation.*10000", "heat_in_two.*direct", "a_batch_that_shares_its_steps", "no_tensor_grows_faster"),
    *("twelve_decades.*128", "each_row_of_an_ensemble.*graph", "the_audit_has_an_implicit", "a_quadrature_that_cannot"),
    *("a_thousand_training_steps.*eager", "drift_in_a_long_solve", "the_other_examples_have_no", "rates.full"),
    *("every_method_has_the_right_gradient.*graph-(?!tsit5|rk4)", "from_two_threads.*(fused|graph-backsolve)"),
)


def parameters_of(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def is_left_to_a_gpu(item):
    """The C++ compiler is slow. Only a core of tests tries the stand-in for CUDA with more than the default adjoint."""
    chosen = parameters_of(item)
    if item.originalname == "test_a_random_field" and "cpu" in chosen["any_target"]:
        return chosen["seed"] >= RANDOM_FIELDS
    if chosen.get("rig") == "cpu-fused":
        return not item.originalname.startswith(HARD_CASES)
    if chosen.get("adjoint") == oa.Interpolate(checkpoints=4) and item.path.stem in SLOW_FILES:
        return "cpu" in chosen.get("rig", chosen.get("eager", ""))
    is_core = item.originalname.startswith(CORE_TESTS)
    on_stand_in = "cpu-graph" in (chosen.get("rig"), chosen.get("graph"))
    return on_stand_in and chosen.get("adjoint", "checkpoint") != "checkpoint" and not is_core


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


def shortened(items):
    """On each of a CPU's engines, a test keeps every value of every parameter, but not every combination."""
    items = [item for item in items if not is_left_to_a_gpu(item)]
    kept, groups = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("cuda") or item.get_closest_marker("mps"):
            kept.add(item)
        elif not any(re.search(pattern, item.name) for pattern in LONG_CASES):
            groups[item.path, item.originalname, *re.findall(r"cpu-\w+", item.name)].append(item)
    kept.update(item for group in groups.values() for item in covering(group))
    return [item for item in items if item in kept]
