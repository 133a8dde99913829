"""Record a function's GPU work once, and replay it with a single launch."""

from collections.abc import Callable

import torch

WARM_UP_CALLS = 2  # Kernels are tuned, and workspaces and communicators made, outside the recording.


def capture(function: Callable[[], None], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], None]:
    """`function` must read and write lasting tensors only, so that graphs can share the memory `pool`.

    The warm-up calls really run: the caller restores whatever they change.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Other threads (the data loader, NCCL's watchdog) may call CUDA meanwhile.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        function()
    return graph.replay
