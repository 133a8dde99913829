"""What a generator can do beyond `G(z, c)`. Each lists the names in its `abilities`."""

from typing import Any, Literal

from dnnlib import UserError

Ability = Literal["w_space", "truncation", "noise", "nvidia_layout"]

LACKING: dict[Ability, str] = {
    # It has `mapping`, `synthesis`, `num_ws` and `w_dim`.
    "w_space": "a mapping network and a W space, as StyleGAN2 has",
    # It takes `truncation_psi`.
    "truncation": "a model that knows its mean code, and this one did not track it",
    # It heeds `noise_mode`, and has buffers named `noise_const`.
    "noise": "a generator with noise inputs",
    # Its layers are those that NVIDIA's code knows.
    "nvidia_layout": "a StyleGAN2 model",
}


def can(G: Any, ability: Ability) -> bool:
    return ability in G.abilities


def require(G: Any, ability: Ability, feature: str) -> None:
    if not can(G, ability):
        raise UserError(f"{feature} needs {LACKING[ability]}")
