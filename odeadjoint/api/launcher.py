"""Launching the passes of a compiled solve, piece by piece or from a recording, without waiting for the device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.passes import Launch, Passes, Swept
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.capture import is_capturing, keep_if_capturing
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.host import Array, read_grid, upload
from odeadjoint.core.timeline import Segment, check_shape, make_timeline, plain_tables
from odeadjoint.core.torch_private import clone_all
from odeadjoint.plans import selection
from odeadjoint.plans.recording import Lease, Recording, RecordingSlot, has_room_for
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.tape import Tape


class Times(NamedTuple):
    """A call's times: `t` itself if it is on the device, and otherwise the entries of `TimeTables`."""

    tensors: list[Tensor]
    on_host: Array | None = None
    ts: Tensor | None = None  # the same on the device
    fixed_steps: int = 0

    def for_solution(self, t: Any) -> Tensor:
        """`Solution.ts`, for the caller's `t`."""
        return t if isinstance(t, Tensor) or self.ts is None else self.ts.clone()


Sweep = Callable[[Tensor], Swept]
Slots = tuple[RecordingSlot, RecordingSlot]  # for solves without and with a tape


class Launcher:
    """Makes room for the steps that earlier solves took, and records the passes of those that repeat."""

    def __init__(self, passes: Passes, slots: Slots | None = None) -> None:
        self.passes, self._slots = passes, slots or (RecordingSlot(), RecordingSlot())
        self._expected_steps = self._most_steps = self._step_bytes = 0
        self._host_times = Times([])

    def expect(self, steps: int, most_steps: int = 0, tape: Tape | None = None) -> None:
        """Make room for the `steps` of a solve that succeeded, the `most_steps` of any, and the records of `tape`."""
        if steps > memory.with_headroom(self._expected_steps) or not self._expected_steps:
            self._expected_steps = steps
        if (most_steps := max(steps, most_steps)) > memory.with_headroom(self._most_steps) or not self._most_steps:
            self._most_steps = most_steps
        self._step_bytes = max(self._step_bytes, tape.step_bytes if tape else 0)

    def needs_tape(self, inputs: AutogradInputs) -> bool:
        return torch.is_grad_enabled() and (inputs.y0.requires_grad or self.passes.guard.has_parameters)

    def times(self, t: Any, y0: Tensor) -> Times:
        if isinstance(t, Tensor) and t.device == y0.device and not (t.is_complex() or t.dtype == torch.bool):
            check_shape(t.shape, "t", self.passes.layout, may_be_empty=False)
            return Times([t])
        return self.host_times(t, y0)

    def host_times(self, t: Any, y0: Tensor) -> Times:
        numbers, times = read_grid(t, "t"), self._host_times
        if times.on_host is None or _key(numbers) != _key(times.on_host):
            if is_capturing(y0.device):
                raise RuntimeError(
                    "during a CUDA graph capture, times on the host must be those of the plan's last call. "
                    "Run the same step once before the capture, or pass t on the device of y0."
                )
            self._host_times = times = self._uploaded(numbers, y0)
        if times.ts is None and not isinstance(t, Tensor):
            self._host_times = times = times._replace(ts=upload(numbers.astype(float), y0))
        keep_if_capturing(y0.device, times)
        return times

    def _uploaded(self, numbers: Array, y0: Tensor) -> Times:
        stepping, stops = self.passes.example.forward, self.passes.stops
        if stops is None and (plain := plain_tables(numbers, y0.dtype)):
            table, span, segments = upload(plain[0], y0), plain[1], 1
            entries, spans, outputs = table.split_with_sizes([len(Segment._fields), 1, 2 * len(numbers)])
            tables = [entries.view(1, -1, 1), outputs.view(-1, 2, 1), spans]
        else:
            timeline = make_timeline(numbers, stops, self.passes.layout)
            tables, span, segments = (
                [upload(x, y0) for x in timeline.table_arrays()],
                timeline.longest_span,
                len(timeline.segments),
            )
        fixed = math.ceil(span / stepping.longest_step)
        return Times(tables, numbers, None, fixed and min(fixed + segments, stepping.max_steps))

    def launch(self, y0: Tensor, times: Times, constants: list[Tensor], has_tape: bool) -> tuple[Launch, Sweep]:
        """Launch the solve piece by piece."""
        keep_if_capturing(y0.device, self)
        with torch.no_grad(), autocast_off(y0.device):
            launch = self.passes.forward(
                self._steps(times), has_tape, len(times.tensors), [y0, *times.tensors, *constants]
            )
        # The tape must let go of the values, whose autograd node is going to hold the tape.
        del launch.tape.values
        launch.tape.problem.field.state_requires_grad = y0.requires_grad
        return launch, partial(self.passes.backward, launch._replace(values=None))  # type: ignore[arg-type]

    def lease(self, y0: Tensor, times: Times, constants: list[Tensor], has_tape: bool) -> Lease | None:
        """A recording of the solve, if there is one to be had."""
        if is_capturing(y0.device):
            return None
        key = self.passes, self._steps(times), *[(x.shape, x.dtype) for x in times.tensors]
        return self._slots[has_tape].lease(key, partial(self._record, y0, times, constants, has_tape))

    def replay(self, lease: Lease, y0: Tensor, times: Times, constants: list[Tensor]) -> tuple[Launch, Sweep]:
        """Launch the solve as one graph. The summary and the rows are valid only while `lease` or the sweep lives."""
        with torch.no_grad(), autocast_off(y0.device):
            launch = lease.recording.forward([y0, *times.tensors, *constants])
        return launch._replace(values=launch.values.clone()), partial(_replay_backward, lease)

    @property
    def expected_steps(self) -> int:
        return self._expected_steps

    def is_paused(self, has_tape: bool) -> bool:
        """Whether this solve should go the ordinary way, because recent ones had to after all."""
        return self._slots[has_tape].is_paused()

    def pause(self, has_tape: bool) -> None:
        self._slots[has_tape].pause()

    def _steps(self, times: Times) -> tuple[int, int | None]:
        expected, most = (max(x, times.fixed_steps) for x in (self._expected_steps, self._most_steps))
        return expected, None if self.passes.may_retry else most

    def _record(self, y0: Tensor, times: Times, constants: list[Tensor], has_tape: bool) -> Recording:
        steps, outputs = self._steps(times), len(times.tensors[0] if times.on_host is None else times.on_host)
        nbytes = memory.with_headroom(steps[0]) * self._step_bytes * has_tape + 3 * sum(x.nbytes for x in constants)
        nbytes += 2 * (outputs + (steps[1] or 0) * has_tape) * y0.nbytes
        compiled = self.passes.compiled
        if not compiled.can_be_recorded or any(x.device != y0.device for x in constants):
            raise CannotCompile("some work around the kernels may need the host")
        if not has_room_for(nbytes, y0.device):
            raise CannotCompile("recordings would hold too much memory")
        forward = partial(self.passes.forward, steps, has_tape, len(times.tensors))
        backward = self.passes.backward if has_tape else None
        with torch.no_grad(), autocast_off(y0.device):
            inputs = [x.detach().clone() for x in (y0, *times.tensors, *constants)]
            launch = forward(inputs)  # which compiles, as a capture cannot
            if backward:
                backward(launch, launch.values)
            if reason := launch.tape.problem.plan.fallback_reason:
                raise CannotCompile(reason)
            del launch
            graphs, uses_libraries = compiled.graphs or selection.find_graphs(y0.device), self.passes.engine == "graph"
            return Recording(graphs, inputs, forward, backward, nbytes, uses_libraries)


def _key(numbers: Array) -> tuple[Any, ...]:
    return numbers.shape, numbers.dtype, numbers.tobytes()


def _replay_backward(lease: Lease, cotangent: Tensor) -> Swept:
    with torch.no_grad(), autocast_off(cotangent.device):
        swept: Swept = lease.recording.backward(lease, cotangent)
    return swept._replace(gradients=clone_all(swept.gradients))
