"""Learn how bouncy a ball is, and how much the air slows it, from the times at which it hits the floor.

Each flight is a solve that an event ends. The next starts from that time and state, so gradients run through them all.
"""

import torch
from torch import Tensor

import odeadjoint as oa

GRAVITY, HEIGHT, BOUNCES = 9.81, 2.0, 4
TRUE_RESTITUTION, TRUE_DRAG = 0.8, 0.3

hits_the_floor = oa.Event(lambda t, y, drag: y[0], direction=-1)


def flight(t: Tensor, y: Tensor, drag: Tensor) -> Tensor:
    _, speed = y
    return torch.stack([speed, -GRAVITY - drag * speed])


def impact_times(restitution: Tensor, drag: Tensor) -> Tensor:
    times, y = [torch.zeros(())], torch.tensor([HEIGHT, 0.0])
    for _ in range(BOUNCES):
        solution = oa.solve(flight, y, [times[-1], 60.0], args=(drag,), event=hits_the_floor)
        height, speed = solution.event_y
        times.append(solution.event_t)
        y = torch.stack([height, -restitution * speed])
    return torch.stack(times[1:])


def main() -> None:
    observed = impact_times(torch.tensor(TRUE_RESTITUTION), torch.tensor(TRUE_DRAG))
    print("impacts at", ", ".join(f"{time:.4f}" for time in observed), "s")
    guess = torch.tensor([0.5, 0.0])
    for round in range(1, 7):  # of the Gauss-Newton method
        jacobian = torch.autograd.functional.jacobian(lambda x: impact_times(*x), guess)
        misfit = impact_times(*guess) - observed
        guess = guess - torch.linalg.pinv(jacobian) @ misfit
        print(f"round {round}: misfit {misfit.norm():.1e} s, restitution {guess[0]:.4f}, drag {guess[1]:.4f}")


if __name__ == "__main__":
    main()
