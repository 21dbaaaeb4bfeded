"""The ranks of a job, and what they tell one another."""

import os
import pickle
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from ds_latent.common.errors import SharedError, UserError, describe_os_error
from ds_latent.distributed.heartbeat import Heartbeat, deadline
from ds_latent.distributed.launchers import Placement
from ds_latent.distributed.rendezvous import meet

T = TypeVar("T")

# Long, since ranks wait while rank 0 downloads a model; the heartbeat finds dead ranks.
_PATIENCE = timedelta(hours=2)


class World:
    def __init__(self, placement: Placement, start_seconds: float) -> None:
        self.launcher, self.rank, self.size = placement.launcher, placement.rank, placement.size
        self.is_first = self.rank == 0
        self.device = _claim_device(placement)
        # DeepSpeed reads these, whichever launcher ran.
        os.environ["RANK"], os.environ["WORLD_SIZE"] = str(self.rank), str(self.size)
        os.environ["LOCAL_RANK"] = str(self.device.index or 0)
        # It would insist that this equals LOCAL_RANK, which is 0 on every CPU rank.
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
        os.environ["DS_ACCELERATOR"] = self.device.type
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        store = meet(placement, start_seconds)
        with deadline(self.rank, start_seconds):
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE
            )
            # Python objects travel between processors, apart from DeepSpeed's tensors.
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
            self._heartbeat = Heartbeat(self.rank)
        self.hosts = self.gather(socket.gethostname())
        self._share_cores()

    def leave(self) -> None:
        self._heartbeat.finish()
        dist.destroy_process_group()

    def describe(self) -> str:
        name = f"cpu x{torch.get_num_threads()}"
        if self.device.type == "cuda":
            name = f"{self.device} {torch.cuda.get_device_name()}"
        by_host: dict[str, list[str]] = {}
        for rank, (host, device) in enumerate(zip(self.hosts, self.gather(name), strict=True)):
            by_host.setdefault(host, []).append(f"rank {rank} on {device}")
        places = "; ".join(f"{host}: {', '.join(ranks)}" for host, ranks in by_host.items())
        return f"{self.size} rank{'s' * (self.size > 1)} ({self.launcher}). {places}"

    def gather(self, value: T) -> list[T]:
        return self.exchange([value] * self.size)

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Send item r to rank r; the result's item r came from rank r."""
        if self.size == 1:
            return list(outgoing)
        parcels = [pickle.dumps(item) for item in outgoing]
        sent = torch.tensor([len(parcel) for parcel in parcels])
        due = torch.empty_like(sent)
        dist.all_to_all_single(due, sent, group=self._group)
        inbox = torch.empty(int(due.sum()), dtype=torch.uint8)
        outbox = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        dist.all_to_all_single(inbox, outbox, due.tolist(), sent.tolist(), group=self._group)
        return [pickle.loads(parcel.numpy().data) for parcel in inbox.split(due.tolist())]

    def any(self, condition: bool) -> bool:
        flag = torch.tensor(int(condition))
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag)

    def add_up(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor on this rank's device with its sum over the ranks."""
        dist.all_reduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor on this rank's device with rank 0's."""
        dist.broadcast(tensor, 0)

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, all raise that rank's error."""
        result, complaint = None, None
        try:
            result = action()
        except UserError as error:
            complaint = str(error)
        except OSError as error:
            complaint = describe_os_error(error)
        for rank, found in enumerate(self.gather(complaint)):
            if found:
                raise SharedError(f"rank {rank} on {self.hosts[rank]}: {found}" if rank else found)
        return result  # type: ignore[return-value]

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or its error."""
        result = self.each(lambda: action() if self.is_first else None)
        return self.gather(result)[0]  # type: ignore[return-value]

    def _share_cores(self) -> None:
        """Ranks on the same cores divide them; torch would give each rank all of them."""
        process = psutil.Process()
        cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else []
        seat = self.hosts[self.rank], cores
        sharers = self.gather(seat).count(seat)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // sharers))


def _claim_device(placement: Placement) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    # Slurm can show each task only its own GPU.
    index = 0 if visible == 1 and placement.launcher == "srun" else placement.local_rank
    if index >= visible:
        raise UserError(f"rank {placement.rank} needs GPU {index}, but its host shows {visible}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
