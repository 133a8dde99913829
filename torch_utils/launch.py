"""Run a function on every rank, whether `--gpus`, torchrun or srun provides the processes."""

import atexit
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dnnlib import UserError
from dnnlib.cluster import Place, launched_place
from dnnlib.errors import gist
from torch_utils.heartbeat import Heartbeat

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
COLLECTIVE_TIMEOUT = timedelta(hours=2)  # Peers wait while one compiles. The heartbeat finds dead ones.
ECHO_DELAY_SECONDS = 3


def pick_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("--device=cuda, but PyTorch finds no GPU; use --device=cpu, or check the driver")
    # srun may show each task only its own GPU.
    count = torch.cuda.device_count()
    if 1 < count <= local_rank:
        raise UserError(f"process {local_rank} of this machine has no GPU of its own: there are {count}")
    return torch.device("cuda", local_rank % count)


def launch(function: Callable[..., T], *args: Any, processes: int = 1, device: str = "auto") -> T:
    """This rank's result of `function(torch.device, *args)`. With `processes`, this one is rank 0."""
    place = launched_place()
    if place is not None and place.world_size > 1:
        return _run_rank(function, args, device, place, lambda: _cluster_store(place))
    if processes == 1:
        return function(pick_device(device), *args)
    return _run_local_ranks(function, args, device, processes)


def _run_local_ranks(function: Callable[..., T], args: tuple[Any, ...], device: str, count: int) -> T:
    gpus = torch.cuda.device_count() if pick_device(device).type == "cuda" else 0
    if gpus < count and device != "cpu":
        raise UserError(f"--gpus={count}, but there are {gpus} GPUs; add --device=cpu for CPU processes")
    _keep_to_loopback()
    store = _loopback_store(0, count)
    context = multiprocessing.get_context("spawn")
    children = [
        context.Process(
            target=_child, args=(function, args, device, Place("spawn", rank, count, rank), store.port)
        )
        for rank in range(1, count)
    ]
    # A child would first run the main module again, and a user's script may call this at its top level.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        for child in children:
            child.start()
    finally:
        sys.modules["__main__"] = main
    threads = torch.get_num_threads()
    try:
        result = _run_rank(function, args, device, Place("spawn", 0, count, 0), lambda: store)
        for child in children:
            child.join()
        return result
    finally:
        for child in children:
            child.kill()
            child.join()
        torch.set_num_threads(threads)
        if dist.is_initialized() and not gpus:  # After a failure, so that a caller can try again.
            dist.destroy_process_group()


def _child(
    function: Callable[..., None], args: tuple[Any, ...], device: str, place: Place, port: int
) -> None:
    try:
        _run_rank(
            function, args, device, place, lambda: dist.TCPStore(LOOPBACK, port, timeout=_join_timeout())
        )
    except UserError as error:
        # If rank 0 has the same error, it reports it and ends this process in the meantime.
        time.sleep(ECHO_DELAY_SECONDS)
        print(f"Error on rank {place.rank}: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_code)


def _run_rank(
    function: Callable[..., T],
    args: tuple[Any, ...],
    device_name: str,
    place: Place,
    connect: Callable[[], dist.Store],
) -> T:
    device = pick_device(device_name, place.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if place.launcher == "spawn" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // place.world_size, 1))
    store = _meet(connect, place)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        with Heartbeat(store, place.rank, place.world_size) as heartbeat:
            dist.init_process_group(
                backend, store=store, rank=place.rank, world_size=place.world_size, timeout=COLLECTIVE_TIMEOUT
            )
            result = function(device, *args)
            dist.all_reduce(torch.zeros(1))  # Rank 0 may host the store, so nobody leaves early.
            heartbeat.stop()
            dist.all_reduce(torch.zeros(1))
            gc.collect()  # NCCL waits for ever while a CUDA graph that holds one of its collectives is alive.
            dist.destroy_process_group()
            return result
    except BaseException as error:
        if device.type == "cuda":
            _limit_teardown(error)
        if not isinstance(error, RuntimeError):
            raise
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise UserError(
            f"rank {place.rank} lost contact with a peer, or could not reach it: {gist(error, 600)}"
        ) from error


def _limit_teardown(error: BaseException) -> None:
    """NCCL can wait for ever at exit, for a graph that holds a collective. Leave before it starts to."""
    status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1

    def leave() -> None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)

    atexit.register(leave)


def _meet(connect: Callable[[], dist.Store], place: Place) -> dist.Store:
    """Wait for every rank, within a time limit."""
    try:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart.
        store = dist.PrefixStore(f"frugan/{attempt}", connect())
        store.set(f"joined/{place.rank}", "")
        store.wait([f"joined/{rank}" for rank in range(place.world_size)], _join_timeout())
    except dist.DistError as error:
        raise UserError(
            f"rank {place.rank} did not meet all {place.world_size} ranks within "
            f"{_join_timeout().total_seconds():g} s (FRUGAN_JOIN_TIMEOUT): {gist(error)}"
        ) from error
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"the ranks cannot meet ({error}); set MASTER_ADDR and MASTER_PORT") from error
    return store


def _join_timeout() -> timedelta:
    return timedelta(seconds=float(os.environ.get("FRUGAN_JOIN_TIMEOUT", 600)))


def _cluster_store(place: Place) -> dist.Store:
    env = os.environ
    if place.launcher == "torchrun":
        return next(dist.rendezvous("env://", timeout=_join_timeout()))[0]
    # Every task works out the same port, below the range that the kernel hands out.
    port = int(
        env.get("MASTER_PORT", 15000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env["SLURM_STEP_ID"])) % 15000)
    )
    if int(env["SLURM_STEP_NUM_NODES"]) == 1:
        _keep_to_loopback()
        if place.rank == 0:
            return _loopback_store(port, place.world_size)
        return dist.TCPStore(LOOPBACK, port, timeout=_join_timeout())
    listing = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
    host = env.get("MASTER_ADDR") or subprocess.check_output(listing, text=True).split()[0]
    return dist.TCPStore(
        host, port, place.world_size, place.rank == 0, _join_timeout(), wait_for_workers=False
    )


def _loopback_store(port: int, world_size: int) -> dist.TCPStore:
    """A store would listen on every interface if it opened its own socket."""
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        world_size,
        True,
        _join_timeout(),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _keep_to_loopback() -> None:
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
