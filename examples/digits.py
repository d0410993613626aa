"""Trains a small network on scikit-learn's digits. It is plain PyTorch: no gpubus import.

gpubus run --warm -- python examples/digits.py --lr 0.01
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on 8x8 digits.")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    # gpubus leaves CUDA_VISIBLE_DEVICES empty for an emulated GPU. With a real one, a broken
    # CUDA should stop the job, not send it quietly to the CPU.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = "cuda" if visible or (visible is None and torch.cuda.is_available()) else "cpu"
    torch.set_num_threads(1)
    torch.manual_seed(0)

    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x = (torch.tensor(images, dtype=torch.float32) / 16)[order].to(device)
    y = torch.tensor(labels)[order].to(device)
    train_x, train_y, test_x, test_y = x[:1400], y[:1400], x[1400:], y[1400:]

    model = nn.Sequential(nn.Linear(64, arguments.width), nn.ReLU(), nn.Linear(arguments.width, 10))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=arguments.lr)
    for epoch in range(1, arguments.epochs + 1):
        for batch in torch.split(torch.randperm(len(train_y), device=device), 64):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.4f}")

    with torch.no_grad():
        accuracy = (model(test_x).argmax(dim=1) == test_y).float().mean().item()
    print(f"device {device} accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
