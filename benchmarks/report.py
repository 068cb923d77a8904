"""The text of a report: the hardware's name, and Markdown tables."""

import platform
import re
from pathlib import Path

import torch


def hardware(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else f"{_processor()}, threads: {torch.get_num_threads()}"
    return f"{name}, torch {torch.__version__}"


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    return model[1] if model else f"{platform.machine()} CPU"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)
