"""Learn how bouncy a ball is, and how much the air slows it, from its height in a few frames of a film.

The whole film is one solve. At each impact the event's reset turns the ball round, and gradients run through them all.
"""

import torch
from torch import Tensor

import odeadjoint as oa

GRAVITY, HEIGHT = 9.81, 2.0
TRUE_RESTITUTION, TRUE_DRAG = 0.8, 0.3
FRAMES = torch.linspace(0, 2.5, 26)  # seconds


def flight(t: Tensor, y: Tensor, restitution: Tensor, drag: Tensor) -> Tensor:
    _, speed = y
    return torch.stack([speed, -GRAVITY - drag * speed])


def bounce(t: Tensor, y: Tensor, restitution: Tensor, drag: Tensor) -> Tensor:
    height, speed = y
    return torch.stack([height, -restitution * speed])


hits_the_floor = oa.Event(lambda t, y, restitution, drag: y[0], direction=-1, reset=bounce)


def drop(restitution: Tensor, drag: Tensor, times: Tensor = FRAMES) -> oa.Solution:
    return oa.solve(flight, torch.tensor([HEIGHT, 0.0]), times, args=(restitution, drag), event=hits_the_floor)


def main() -> None:
    film = drop(torch.tensor(TRUE_RESTITUTION), torch.tensor(TRUE_DRAG))
    print(f"{int(film.event_count)} impacts in {FRAMES[-1]:.1f} s")
    guess = torch.tensor([0.7, 0.0])
    for round in range(1, 6):  # of the Gauss-Newton method
        jacobian = torch.autograd.functional.jacobian(lambda x: drop(*x).ys[:, 0], guess)
        misfit = drop(*guess).ys[:, 0] - film.ys[:, 0]
        guess = guess - torch.linalg.pinv(jacobian) @ misfit
        print(f"round {round}: misfit {misfit.norm():.1e} m, restitution {guess[0]:.4f}, drag {guess[1]:.4f}")


if __name__ == "__main__":
    main()
