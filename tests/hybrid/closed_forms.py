"""Hybrid problems whose solutions are known."""

import torch

import odeadjoint as oa

OUTPUTS = [0, 0.2, 0.6, 0.9, 2]
BALL = (2.0, 9.81, 0.8, 0.25)  # height, gravity, restitution, floor


def wide(x):
    return torch.tensor(x, dtype=torch.float64, requires_grad=True)


def decay_with_jumps(y0, k, times, jump, outputs=OUTPUTS):
    """Decay at the rate `k`, in either direction of time. At `times[i]` the state becomes `jump(i, t, y)`."""
    states, sign = [], 1 if outputs[-1] >= outputs[0] else -1
    for output in outputs:
        y, now = y0, outputs[0]
        for i, time in enumerate(times):
            if sign * outputs[0] <= sign * time <= sign * output:
                y, now = jump(i, time, y * torch.exp(-k * (time - now))), time
        states.append(y * torch.exp(-k * (output - now)))
    return torch.stack(states)


def exact_ball(height, gravity, restitution, floor, end):
    """The state at `end`, and the number of bounces before it."""
    now, count = torch.sqrt(2 * (height - floor) / gravity), 0
    if now > end:
        return torch.stack([height - gravity * end**2 / 2, -gravity * end]), 0
    speed = gravity * now
    while True:
        speed, count = speed * restitution, count + 1
        if now + 2 * speed / gravity > end:
            flight = end - now
            return torch.stack([floor + speed * flight - gravity * flight**2 / 2, speed - gravity * flight]), count
        now = now + 2 * speed / gravity


def ball_problem(height, gravity, restitution, floor, direction=-1):
    """The field, the initial state and the event."""

    def f(t, y):
        return torch.stack([y[..., 1], -gravity.expand_as(y[..., 1])], dim=-1)

    def reset(t, y):
        return torch.stack([y[..., 0], -restitution * y[..., 1]], dim=-1)

    event = oa.Event(lambda t, y: y[..., 0] - floor, direction, reset=reset)
    return f, torch.stack([height, torch.zeros_like(height)], dim=-1), event
