"""Classify handwritten digits with a convolutional ODE.

The images are scikit-learn's `load_digits`: E. Alpaydin and C. Kaynak (1998), Optical Recognition of Handwritten
Digits, UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import odeadjoint as oa

CHANNELS, BATCH = 16, 64


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def load_images(device: str) -> tuple[Tensor, Tensor]:
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device)
    return images[:, None], torch.tensor(digits.target, device=device)


class Field(nn.Module):
    """Smooth, because the kinks of a ReLU would spoil the gradient of long steps."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.SiLU(), nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        )

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def build_classifier() -> nn.Sequential:
    """Only the ODE is nonlinear: without it, this would be logistic regression."""
    return nn.Sequential(
        nn.Conv2d(1, CHANNELS, 3, padding=1),
        nn.BatchNorm2d(CHANNELS),
        oa.NeuralODE(Field(), rtol=1e-3, atol=1e-3),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(CHANNELS * 4 * 4, 10),
    )


def shuffled_batches(count: int, epochs: int) -> Tensor:
    """All have one size, so that a GPU can reuse the graphs that it compiled for the first."""
    return torch.cat([torch.randperm(count)[: count - count % BATCH] for _ in range(epochs)]).view(-1, BATCH)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> list[float]:
    batches, losses = shuffled_batches(len(images), epochs).to(images.device), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(batches))
    for batch in (bar := tqdm(batches, desc="Training")):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        bar.set_postfix(loss=losses[-1], refresh=False)
    return losses


def plot(losses: list[float], images: Tensor, labels: Tensor, chances: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subfigures(1, 2)
    left.subplots().set(xlabel="training step", ylabel="cross-entropy, with smoothed labels")
    left.axes[0].plot(losses)
    right.suptitle("The hardest held-out images")
    hardest = chances.gather(1, labels[:, None])[:, 0].argsort()[:12]
    for index, axes in zip(hardest, right.subplots(3, 4).flat, strict=True):
        label, guess = labels[index].item(), chances[index].argmax().item()
        axes.imshow(images[index, 0], cmap="gray_r")
        axes.set_title(f"{label} read as {guess}", color="black" if guess == label else "red", fontsize=10)
        axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--short", action="store_true", help="train for fewer epochs")
    parser.add_argument("--save", type=Path, help="where to save the weights")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    images, labels = load_images(arguments.device)
    held_out = torch.arange(len(images), device=arguments.device) % 5 == 0

    model = build_classifier().to(arguments.device)
    losses = train(model, images[~held_out], labels[~held_out], epochs=2 if arguments.short else 15)
    images, labels = images[held_out], labels[held_out]
    with torch.no_grad():
        chances = model.eval()(images).softmax(1)
    right = (chances.argmax(1) == labels).sum().item()
    print(f"Held-out accuracy on {arguments.device}: {right / len(labels):.2%} ({right} of {len(labels)})")
    if arguments.save:
        torch.save(model.state_dict(), arguments.save)
    plot(losses, images.cpu(), labels.cpu(), chances.cpu(), Path("digits.png"))
    print("Saved digits.png")


if __name__ == "__main__":
    main()
