"""Small saved models, and a web server on this machine."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import torch
from PIL import Image

from dnnlib import EasyDict
from training.models.pickle_writer import write_pickle
from training.models.snapshots import save_snapshot
from training.networks import fastgan, stylegan2

REFERENCE_MODELS = ("ada-rgb32", "ada-cond-gray16", "stylegan3-repo-rgb32")


def small_networks(c_dim=0, resolution=16, channels=3, timestep=False, **synthesis):
    widths = {"channel_base": 128, "channel_max": 16}
    networks = {"D": stylegan2.Discriminator(c_dim + timestep, resolution, channels, **widths).eval()}
    for name in ("G", "G_ema"):
        G = stylegan2.Generator(8, c_dim, 12, resolution, channels, {"num_layers": 2}, widths | synthesis)
        networks[name] = G.eval().requires_grad_(False)
        # New networks ignore their noise, have a mean w of 0, and saturate most pixels.
        G.mapping.w_avg.normal_()
        for key, parameter in G.named_parameters():
            if key.endswith("noise_strength"):
                parameter.fill_(0.2)
            if key.endswith("torgb.weight"):
                parameter.mul_(0.2)
    return networks


def saved_stylegan2(folder, class_names=(), name="model.safetensors", **kwargs):
    """The path of a new snapshot, and its networks."""
    networks = small_networks(c_dim=len(class_names), **kwargs)
    save_snapshot(folder / name, networks, {"class_names": list(class_names)})
    return folder / name, networks


def saved_fastgan(folder, c_dim=0, lite=False, resolution=32, width=8):
    """A snapshot without D, so that any attempt to build one fails."""
    G = fastgan.Generator(c_dim, resolution, 3, z_dim=8, lite=lite, channel_max=width).requires_grad_(False)
    for _ in range(8):  # Settles BatchNorm's running statistics.
        G(torch.randn(4, 8), torch.eye(c_dim)[torch.arange(4) % c_dim] if c_dim else None)
    save_snapshot(folder / "fastgan.safetensors", {"G_ema": G}, {})
    return folder / "fastgan.safetensors", G.eval()


def seed_z(seeds, z_dim):
    return torch.from_numpy(np.stack([np.random.RandomState(seed).randn(z_dim) for seed in seeds])).float()


def read_picture(path):
    with Image.open(path) as image:
        return np.atleast_3d(np.array(image)).astype(int)


def grey_error(path, image):
    """The largest difference between a saved picture and a generator's [C, H, W] output."""
    expected = np.floor(np.clip(np.asarray(image) * 127.5 + 128, 0, 255)).transpose(1, 2, 0)
    actual = read_picture(path)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max()


@contextmanager
def serving(body, status=200, length="true", busy=0, headers=()):
    """Yield an address, and the list of requests that reach it.

    `length` is the size announced, or None. The first `busy` requests get a 503.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(503 if len(requests) <= busy else status)
            for header in headers:
                self.send_header(*header)
            if length is not None:
                self.send_header("Content-Length", str(len(body) if length == "true" else length))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/model.pkl", requests
        finally:
            server.shutdown()


def pickled(folder, networks):
    write_pickle(EasyDict(networks, class_names=[], training_set_kwargs=None), folder / "model.pkl")
    return folder / "model.pkl"


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call
