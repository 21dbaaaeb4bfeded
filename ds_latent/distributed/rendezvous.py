"""Let the ranks find one another, or say who did not come."""

import ipaddress
import os
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from ds_latent.common.errors import UserError, first_line
from ds_latent.distributed.launchers import Placement

_LOOPBACK = "127.0.0.1"
_servers: dict[Placement, dist.Store] = {}


def meet(placement: Placement, seconds: float, meeting: int) -> tuple[dist.Store, dict[str, str]]:
    """A store that all ranks have reached, and variables that name their network interface.

    `meeting` counts the times that these processes have met before.
    """
    master_ip = _resolve(placement.master[0]) if placement.master else _LOOPBACK
    store = _open_store(placement, seconds, meeting)
    store.set(f"arrived/{placement.rank}", master_ip)
    keys = [f"arrived/{rank}" for rank in range(placement.size)]
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() > deadline:
            missing = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            raise UserError(
                f"the launcher promised {placement.size} ranks, but rank {', '.join(missing)} did "
                f"not start within {seconds:g} s (engine.start_seconds)"
            )
        time.sleep(0.05)
    # Debian maps a host's own name to 127.0.1.1, so ask how the other hosts reach rank 0.
    addresses = [store.get(key).decode() for key in keys]
    outside = [ip for ip in addresses if not ipaddress.ip_address(ip).is_loopback]
    alone = os.environ.get("LOCAL_WORLD_SIZE") == str(placement.size) or not outside
    interface = _interface_towards(_LOOPBACK if alone else outside[0])
    names = ["GLOO_SOCKET_IFNAME"] + ["NCCL_SOCKET_IFNAME"] * alone
    return store, {name: os.environ.get(name, interface) for name in names}


def _open_store(placement: Placement, seconds: float, meeting: int) -> dist.Store:
    if placement.size == 1:
        return dist.HashStore()
    if placement.local_job:
        file = _private_folder() / f"{placement.local_job}-{meeting}"
        return dist.FileStore(str(file), placement.size)
    # Kept open: a quick rank would otherwise reach the last meeting's store as it closes.
    if placement not in _servers:
        _servers[placement] = _connect(placement, seconds)
    # torchrun keeps its store when it restarts the ranks.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{restarts}-{meeting}", _servers[placement])


def _connect(placement: Placement, seconds: float) -> dist.Store:
    assert placement.master
    host, port = placement.master
    serves = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        listener = None
        if serves and host in ("localhost", _LOOPBACK):
            listener = socket.create_server((_LOOPBACK, port)).detach()
        return dist.TCPStore(
            host,
            port,
            is_master=serves,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=listener,
        )
    except (OSError, RuntimeError) as error:
        action = "listen on" if serves else "reach rank 0 at"
        raise UserError(f"cannot {action} {host}:{port}: {first_line(error)}") from None


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"ds-latent-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
    return folder


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise UserError(f"cannot find rank 0's host {host} ({error}); set MASTER_ADDR") from None


def _interface_towards(ip: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))  # Looks up the route and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, found in interfaces if any(a.address == own for a in found))
