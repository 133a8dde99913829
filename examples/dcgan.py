"""DANI and QADDRS in a plain DCGAN. The lines that they add or change are marked `# +`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dani import NoiseInjection, OverfittingController
from qaddrs import Rejection


def train(images: Tensor, steps: int, batch: int = 16) -> tuple[nn.Module, list[tuple[float, int]]]:
    """`images` is [n, 1, 16, 16] in [-1, 1]. Returns the generator, and p and N after each step."""
    G = nn.Sequential(
        *(nn.ConvTranspose2d(16, 32, 4), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh()),
    )
    D = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(32, 1, 4), nn.Flatten()),
    )
    G_adam, D_adam = (torch.optim.Adam(network.parameters(), 0.002, (0.5, 0.999)) for network in (G, D))
    controller = OverfittingController(batch, target=0.2, kimg=2)  # +
    inject, reject = NoiseInjection(), Rejection(batch)  # +

    trace = []
    for _ in range(steps):
        real, fake = images[torch.randint(len(images), (batch,))], G(torch.randn(batch, 16, 1, 1))
        real_logits, fake_logits = (D(inject(x, controller.p)) for x in (real, fake.detach()))  # +
        loss = reject.mean(F.softplus(-real_logits), real_logits, real=True)  # +
        loss = loss + reject.mean(F.softplus(fake_logits), fake_logits, real=False)  # +
        D_adam.zero_grad()
        loss.backward()
        D_adam.step()

        G_adam.zero_grad()
        F.softplus(-D(inject(fake, controller.p))).mean().backward()  # +
        G_adam.step()

        controller.update(real_logits)  # +
        reject.step(controller.p)  # +
        trace.append((controller.p.item(), int(reject.count)))
    return G, trace


def discs(count: int) -> Tensor:
    """White discs of random sizes on black."""
    axis = torch.linspace(-1, 1, 16)
    return torch.tanh(10 * (0.4 + 0.4 * torch.rand(count, 1, 1, 1) - torch.hypot(axis, axis[:, None])))


if __name__ == "__main__":
    p, count = train(discs(20), steps=400)[1][-1]
    print(f"p = {p:.2f}, N = {count}")
