"""The objective of `--cfg=quick`: redraw the photos from their codes, and make what lies among them real."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frugan_core.loss import Batch, GANLoss, Learner, Objective, Phase, Report, TrainingSet
from torch_utils.ops.warping import warp
from training.loss.quick import alignment, codes
from training.loss.quick.bank import Bank, choose_anchors
from training.networks.quick_generator import FLOW, LOOK, SHAPE, jittered

WARM_ITERATIONS = 400
WEIGHTS = {"adversary": 0.12, "anchor": 1, "patches": 1, "repulsion": 3, "labels": 0.3}
FULL_ANCHOR_FROM = 80  # Photos. With fewer, each is seen so often that its neighbours would become copies.
PIXEL_WEIGHT = 2  # In the anchor, beside its features.
ALIGNING_SIDE, ALIGNING_TAPS = 224, (3, 4)
CHUNK = 8


class QuickLoss(GANLoss):
    """`anchors` photos, spread over the set, get a code. `without` names parts to leave out, for ablation."""

    codes: Tensor
    bank: Bank

    def __init__(self, *, anchors: int, without: Sequence[str] = (), **game: Any) -> None:
        super().__init__(**game)
        self.without = frozenset(without)
        self.register_buffer("codes", torch.zeros(anchors, LOOK + SHAPE))
        anchor = WEIGHTS["anchor"] * min(anchors / FULL_ANCHOR_FROM, 1)
        self._weights = WEIGHTS | {"anchor": anchor} | dict.fromkeys(without, 0)
        self._all_anchored = False
        self._judged: list[tuple[Tensor, Tensor]] = []  # Images of this pass, with their logits.

    def phases(self) -> list[Phase]:
        kernels = Learner(
            "G.kernels", "G", optimiser="plain kernels" if "muon" in self.without else "kernels"
        )
        G, start = (kernels, Learner("G.trim", "G")), 0 if "warmup" in self.without else WARM_ITERATIONS
        return [
            Phase("Gwarm", self.warm_up, G, stop=start),
            Phase("GDmain", self.play, (*G, Learner("D", "D")), start=start),
        ]

    def study(self, data: TrainingSet) -> None:
        pixels, labels = self._anchor_photos(data)
        self.G.mapping.scaled.fit(labels)
        self.D.scaled.fit(labels)
        D, views, small, moments = self.D, [], [], []
        for part in pixels.split(CHUNK):
            images = part / 127.5 - 1
            enlarged = F.interpolate(images, ALIGNING_SIDE, mode="bicubic", antialias=True)
            views.append(D.features(enlarged, ALIGNING_TAPS, D.compute_dtype))
            small.append(F.adaptive_avg_pool2d(images, FLOW))
            maps = (x.float() for x in D.raw_maps(images))
            moments.append([torch.stack([x.mean((2, 3)), x.square().mean((2, 3))], 1) for x in maps])
        for head, parts in zip(D.heads, zip(*moments, strict=True), strict=True):
            mean, square = torch.cat(parts).mean(0)[:, :, None, None]
            head.mean.copy_(mean)
            head.gain.copy_((square - mean.square()).clamp(min=1e-8).rsqrt())

        maps = (torch.cat(parts).float() for parts in zip(*views, strict=True))
        scaled = [x / (x.std((0, 2, 3), keepdim=True) + 1e-8) for x in maps]
        flows, aligned = alignment.align(scaled, 0 if "alignment" in self.without else alignment.STEPS)
        found, flow_basis = codes.make_codes(torch.cat(small), flows, aligned)
        self.codes.copy_(found)
        self.G.flow_basis.copy_(flow_basis)
        mixed = 1 if "mixing" in self.without else codes.MIXED
        codes.fit_mapping(self.G.mapping, self.codes, labels, mixed, D.compute_dtype)

    def attach(self, data: TrainingSet) -> None:
        pixels, labels = self._anchor_photos(data)
        shapes = [head.shape for head in self.D.heads]
        self.bank = Bank(pixels, labels, shapes, self.D.cells, self.D.compute_dtype).to(pixels.device)
        for first in range(0, len(pixels), CHUNK):
            maps = self.D.maps(pixels[first : first + CHUNK] / 127.5 - 1)
            for level, x in zip(self.bank.levels, maps, strict=True):
                level.store(first, x)
        self.bank.finish()
        self._all_anchored = len(pixels) == len(data)

    def discriminate(self, images: Tensor, c: Tensor) -> Tensor:
        for known, logits in self._judged:
            if known is images:
                return logits
        return self.D(self.pixel_pipe(images), c, self.feature_pipe if self.feature_pipe.pipes else None)

    def g_penalty(self, fake_logits: Tensor) -> Tensor:
        return -fake_logits

    def d_penalty(self, margins: Tensor) -> Tensor:
        return F.relu(1 - margins)

    def warm_up(self, batch: Batch) -> Objective:
        """It needs no feature network, and so costs a third as much."""
        indices, code, c = self._anchors(2 * len(batch.z))
        errors = pyramid_errors(warp(self.G.texture(code, c), self.G.flow(code)) - self.bank.images(indices))
        return errors.mean(), {"Loss/G/anchor": PIXEL_WEIGHT * errors}

    def play(self, batch: Batch) -> tuple[dict[str, Tensor], Report]:
        """One pass of G and of the features serves both networks."""
        G, bank, count = self.G, self.bank, len(batch.z)
        indices, anchor_code, anchor_c = self._anchors(max(count // 2, 1))
        code = torch.cat([G.code(batch.z, batch.fake_c), anchor_code])
        flow = G.flow(code)
        # Only the anchors move the warp. A sample could otherwise escape the repulsion by bending one photo.
        flow = torch.cat([flow[:count].detach(), flow[count:]])
        images = warp(G.texture(code, torch.cat([batch.fake_c, anchor_c])), flow)
        sizes = [count, len(indices)]
        fake, redrawn = images.split(sizes)
        fake_maps, redrawn_maps = zip(*(x.split(sizes) for x in self.D.maps(images)), strict=True)

        adversarial, d_loss, report = self._contest(batch, fake, fake_maps)
        differences = zip(redrawn_maps, bank.maps(indices), strict=True)
        feature_errors = torch.stack([(own - real).abs().mean((1, 2, 3)) for own, real in differences])
        terms = {
            "anchor": PIXEL_WEIGHT * pyramid_errors(redrawn - bank.images(indices))
            + feature_errors.float().mean(0),
            "patches": bank.patch_errors(fake_maps, batch.fake_c),
            "repulsion": bank.nearness(fake, fake_maps[-1]),
        }
        if G.c_dim and self._weights["labels"]:
            terms["labels"], d_labels = self._label_errors(fake_maps, batch.fake_c)
            d_loss = d_loss + d_labels.mean()
        weights = self._weights
        g_loss = sum(
            (weights[name] * term.mean() for name, term in terms.items()), weights["adversary"] * adversarial
        )
        return {"G": g_loss, "D": d_loss}, report | {f"Loss/G/{name}": term for name, term in terms.items()}

    def _contest(
        self, batch: Batch, fake: Tensor, fake_maps: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Report]:
        """G's and D's adversarial terms, through the methods that QADDRS and the user's losses override."""
        try:
            if self.pixel_pipe.pipes:
                self._judged.append((fake, self.discriminate(fake, batch.fake_c)))
            else:
                self._judged.append((fake, self.D.judge(fake_maps, batch.fake_c, self.feature_pipe)))
                if self._all_anchored:  # Then the reals' features are at hand too.
                    indices = torch.randint(len(self.codes), (len(fake),), device=fake.device)
                    batch = batch._replace(real=self.bank.images(indices), real_c=self.bank.labels[indices])
                    self._judged.append(
                        (batch.real, self.D.judge(self.bank.maps(indices), batch.real_c, self.feature_pipe))
                    )
            (g_loss, g_report), (d_loss, d_report) = (
                self.g_objective(batch, fake),
                self.d_objective(batch, fake),
            )
        finally:
            self._judged.clear()
        return g_loss, d_loss, g_report | d_report

    def _label_errors(self, fake_maps: Sequence[Tensor], fake_c: Tensor) -> tuple[Tensor, Tensor]:
        """G's and D's. A blend of photos can lose what marks their class, if each has it in another place."""
        count = len(fake_c)
        real, other = torch.randint(len(self.codes), (2, 2 * count), device=fake_c.device)
        maps = [torch.cat(pair) for pair in zip(fake_maps, self.bank.maps(real[:count]), strict=True)]
        c, other_c = torch.cat([fake_c, self.bank.labels[real[:count]]]), self.bank.labels[other]
        # Reals and fakes share the batch's statistics, so that G cannot hide what all its samples lack.
        errors = F.relu(1 - self.D.preference(maps, c, other_c)) * (c != other_c).any(1)
        return errors[:count], errors[count:]

    def _anchors(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Indices of photos, their codes with noise, and their labels."""
        indices = torch.randint(len(self.codes), (count,), device=self.codes.device)
        noise = torch.randn(count, LOOK, device=self.codes.device)
        return indices, jittered(self.codes[indices], noise), self.bank.labels[indices]

    def _anchor_photos(self, data: TrainingSet) -> tuple[Tensor, Tensor]:
        indices = choose_anchors(data, len(self.codes))
        pixels, labels = (torch.from_numpy(each) for each in (data.images(indices), data.labels(indices)))
        return pixels.to(self.codes.device), labels.to(self.codes.device)


def pyramid_errors(difference: Tensor) -> Tensor:
    """[n]: the mean absolute value, at full, half and quarter size."""
    half = F.avg_pool2d(difference, 2)
    return torch.stack(
        [level.abs().mean((1, 2, 3)) for level in (difference, half, F.avg_pool2d(half, 2))]
    ).mean(0)
