import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from frugan.inference import cpu_synthesis
from frugan.inference.cpu_synthesis import PreparedLayer, PreparedSynthesis
from tests.helpers import relative_error
from tests.model_helpers import small_networks


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(
    st.fixed_dictionaries(
        {
            "resolution": st.sampled_from([4, 16, 32]),
            "architecture": st.sampled_from(["skip", "orig", "resnet"]),
            "conv_clamp": st.sampled_from([None, 0.7]),
            "use_noise": st.booleans(),
        },
        optional={
            "resample_filter": st.sampled_from([(1, 2, 4, 1), (1, 4, 6, 4, 1)]),
            "activation": st.just("swish"),
        },
    ),
    st.integers(1, 5),
    st.sampled_from(["const", "none"]),
)
def test_it_equals_the_plain_network(options, batch, noise_mode):
    synthesis = small_networks(**options)["G"].synthesis
    for name, parameter in synthesis.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    ws = torch.randn(batch, synthesis.num_ws, synthesis.w_dim)
    with pytest.MonkeyPatch.context() as patch:  # Sizes at which these small networks are split too.
        patch.setattr(cpu_synthesis, "BLOCK_VALUES", 2**12)
        patch.setattr(cpu_synthesis, "BAND_TILES", 24)
        actual = PreparedSynthesis(synthesis)(ws, noise_mode)
    assert not any(isinstance(module, PreparedLayer) for module in synthesis.modules())
    assert relative_error(actual, synthesis(ws, noise_mode=noise_mode)) < 1e-4


def test_threads_keep_the_order_and_are_given_back():
    synthesis = small_networks()["G"].synthesis
    prepared, ws = PreparedSynthesis(synthesis), torch.randn(7, synthesis.num_ws, synthesis.w_dim)
    assert isinstance(prepared.blocks[-1].conv0, PreparedLayer)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert relative_error(prepared(ws, "const"), synthesis(ws, noise_mode="const")) < 1e-4
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_each_picture_gets_its_own_random_noise():
    synthesis = small_networks()["G"].synthesis
    first, second = PreparedSynthesis(synthesis)(torch.ones(2, synthesis.num_ws, synthesis.w_dim), "random")
    assert relative_error(first, second) > 0.01
