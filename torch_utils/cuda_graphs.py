"""Record a function's GPU work once, and replay it with a single launch."""

from collections.abc import Callable

import torch

from dnnlib import UserError
from dnnlib.errors import gist

WARM_UP_CALLS = 2


class Recorder:
    """Its graphs share one memory pool, so each function must read and write lasting tensors only.

    Warm up every function before recording any: the pool's memory is of no use to eager calls.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # The allocator reuses memory only within one stream.

    def warm_up(self, function: Callable[[], None]) -> None:
        """Really runs it, so that kernels are tuned, and workspaces and communicators made."""
        torch.cuda.empty_cache()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(WARM_UP_CALLS):
                function()
        torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile. The outer context restores
        # the stream, which the inner one does not after a failure.
        recording = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self._stream), recording:
                function()
        except RuntimeError as failure:
            try:
                torch.rand(1, device="cuda")
            except RuntimeError:  # Older releases of torch leave the generator in recording mode.
                raise UserError(
                    f"recording a CUDA graph failed for good ({gist(failure)}); use --compile=off"
                ) from failure
            raise
        return graph.replay
