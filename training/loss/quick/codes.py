"""Give each anchor photo a code, and teach the mapping to put latents among those codes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.warping import warp
from training.loss.quick.alignment import inverted
from training.networks.quick_generator import LOOK, SHAPE, Mapping

FLOW_WEIGHT = 0.7  # Beside pixels and features, in what makes two photos neighbours.
WHITENING = 0.5
MIXED = 4  # Codes that a latent lies among.
OTHER_LABEL = 20  # The penalty on a score, for a label as far away as labels typically are.
BALANCING_STEPS, BALANCING_BATCH = 30, 4096
FITTING_STEPS, FITTING_BATCH, FITTING_RATE = 1000, 512, 0.01


def make_codes(small: Tensor, flows: Tensor, aligned: Tensor) -> tuple[Tensor, Tensor]:
    """From photos at `FLOW` px: their codes, and the linear map from a shape to the flow that G applies."""

    def unit(x: Tensor) -> Tensor:
        return F.normalize((x - x.mean(0)).flatten(1), dim=1)

    traits = torch.cat(
        [unit(warp(small, flows)), unit(F.avg_pool2d(aligned, 2)), FLOW_WEIGHT * unit(flows)], 1
    )
    variances, scores = _components(traits - traits.mean(0), LOOK)
    look = _on_sphere(scores * variances ** ((1 - WHITENING) / 2))
    inverse = inverted(flows).flatten(1)
    shape = _components(inverse, SHAPE)[1] * len(small) ** 0.5
    return torch.cat([look, shape], 1), shape.T @ inverse / len(small)


def label_distances(c: Tensor, labels: Tensor) -> Tensor:
    """[len(c), len(labels)], squared, in units of their mean among `labels`."""
    c, labels = c - labels.mean(0), labels - labels.mean(0)  # Years would drown in rounding.
    squares = c.square().sum(1, keepdim=True) - 2 * c @ labels.T + labels.square().sum(1)
    return squares / (2 * labels.square().sum(1).mean()).clamp(min=1e-6)


def fit_mapping(mapping: Mapping, codes: Tensor, labels: Tensor, mixed: int, dtype: torch.dtype) -> None:
    """It learns to blend the codes of its label that lie furthest in its direction."""
    device, handicap = codes.device, torch.zeros_like(codes[:, 0])

    def draw(count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Directions, labels, and for each the chosen codes' indices and weights."""
        z, c = (
            torch.randn(count, LOOK, device=device),
            labels[torch.randint(len(labels), (count,), device=device)],
        )
        scores = z @ codes[:, :LOOK].T + handicap
        if labels.shape[1]:
            scores -= OTHER_LABEL * label_distances(c, labels)
        best, indices = scores.topk(min(mixed + 1, len(codes)))
        # By its lead over the first that is left out, so that a code fades in and out as z moves.
        lead = (best[:, :-1] - best[:, -1:] + 1e-6).sqrt()
        return z, c, indices[:, :-1], lead / lead.sum(1, keepdim=True)

    for _ in range(BALANCING_STEPS):  # Until every photo has the same share.
        *_, indices, weights = draw(BALANCING_BATCH)
        shares = handicap.new_zeros(BALANCING_BATCH, len(codes)).scatter_(1, indices, weights).mean(0)
        handicap -= 0.5 * (shares * len(codes) + 0.05).log()

    optimiser = torch.optim.Adam(mapping.requires_grad_(True).parameters(), betas=(0.9, 0.99), fused=True)
    for step in range(FITTING_STEPS):
        optimiser.param_groups[0]["lr"] = FITTING_RATE * min(1, 2 - 2 * step / FITTING_STEPS)
        z, c, indices, weights = draw(FITTING_BATCH)
        blend = (weights[:, :, None] * codes[indices]).sum(1)
        with torch.enable_grad():
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                guess = mapping(z, c)
            F.mse_loss(guess.float(), torch.cat([_on_sphere(blend[:, :LOOK]), blend[:, LOOK:]], 1)).backward()
        optimiser.step()
        optimiser.zero_grad()
    mapping.requires_grad_(False)


def _on_sphere(look: Tensor) -> Tensor:
    return F.normalize(look, dim=1) * LOOK**0.5


def _components(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest variances, and the rows' unit scores along them. Zeros pad a tiny set's."""
    variances, scores = (each.float() for each in torch.linalg.eigh((rows @ rows.T).double()))
    variances, scores = variances[-count:].clamp(min=0), scores[:, -count:]
    missing = (count - len(variances), 0)
    return F.pad(variances, missing), F.pad(scores * (variances > 1e-5 * variances[-1]), missing)
