"""A generator as an ONNX file: inputs `z` and, if it is conditional, `c`; output `image`."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from dnnlib import outputs

OPSET = 18


class FixedGenerator(nn.Module):
    """G with its options built in, so that tensors are its only arguments."""

    def __init__(self, G: nn.Module, truncation_psi: float, noise_mode: str) -> None:
        super().__init__()
        self.G = G
        self.options = {"noise_mode": noise_mode} | (
            {"truncation_psi": truncation_psi} if truncation_psi != 1 else {}
        )
        self.eval()

    def forward(self, z: Tensor, c: Tensor | None = None) -> Tensor:
        return self.G(z, c, **self.options)


def write_onnx(generator: FixedGenerator, z: Tensor, c: Tensor, path: Path) -> None:
    """`z` and `c` are examples, of two rows or more."""
    inputs = _inputs(z, c)
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They concern the exporter's own insides.
        program = torch.onnx.export(
            generator,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["image"],
            dynamic_shapes=tuple({0: batch} for _ in inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
    model = program.model_proto
    # Protocol buffers that follow each other are read as one, which puts the mark at the end.
    ending = type(model)(doc_string=str(outputs.Mark("export")))
    path.write_bytes(model.SerializeToString() + ending.SerializeToString())


def run_onnx(path: Path, z: Tensor, c: Tensor) -> Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    (image,) = session.run(["image"], {name: tensor.numpy() for name, tensor in _inputs(z, c).items()})
    return torch.from_numpy(image)


def _inputs(z: Tensor, c: Tensor) -> dict[str, Tensor]:
    return {"z": z, "c": c} if c.shape[1] else {"z": z}
