"""The ranks of a job, and what they tell one another."""

import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from itertools import count
from typing import ClassVar, TypeVar

import psutil
import torch
import torch.distributed as dist

from ds_latent.common.environment import variables
from ds_latent.common.errors import RankError, SharedError, UserError, describe_error
from ds_latent.distributed.heartbeat import Heartbeat, deadline, lost_contact
from ds_latent.distributed.launchers import Placement, find_placement
from ds_latent.distributed.rendezvous import meet

T = TypeVar("T")

# Long, since ranks wait while rank 0 downloads a model; the heartbeat finds dead ranks.
_PATIENCE = timedelta(hours=2)
_meetings = count()


class _AlreadyShared(SharedError):
    """The other ranks have left `each` with it."""


@contextmanager
def joined(start_seconds: float) -> Iterator["World"]:
    """The world that this process is in, or else its launcher's, for the time being."""
    if World.current:
        with _own_random_numbers(World.current):
            yield World.current
        return
    world = World(_placement(), start_seconds)
    try:
        with _own_random_numbers(world):
            yield world
    except BaseException as error:
        is_alone = not isinstance(error, SharedError) and error is not world.shared_error
        if world.leave(failed=is_alone) and isinstance(error, RuntimeError):
            raise RankError(lost_contact(world.rank)) from error
        raise
    world.leave()


class World:
    """All ranks of a job. Every rank must call each method, in the same order."""

    current: ClassVar["World | None"] = None

    def __init__(self, placement: Placement, start_seconds: float) -> None:
        self.launcher, self.rank, self.size = placement.launcher, placement.rank, placement.size
        self.is_first = self.rank == 0
        self.device = _claim_device(placement)
        self.shared_error: Exception | None = None
        """This rank's last error that `each` told the others of."""
        # Between two runs of one script, a rank may have work of its own.
        meeting = next(_meetings)
        seconds = _PATIENCE.total_seconds() if meeting else start_seconds
        with ExitStack() as undo:
            undo.enter_context(variables(self._for_deepspeed()))
            if not dist.is_initialized():
                self._start_process_group(placement, seconds, meeting, undo)
            with deadline(self.rank, seconds):
                # Python objects travel between processors, apart from DeepSpeed's tensors.
                self._group = self._new_group(_PATIENCE, undo)
                self._heartbeat = Heartbeat(self.rank, lambda wait: self._new_group(wait, undo))
            self.hosts = self.gather(socket.gethostname())
            self.memory = min(self.gather(self._own_memory()))
            """Of the smallest device, in bytes."""
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            self._share_cores()
            self._undo = undo.pop_all()
        World.current = self

    def leave(self, failed: bool = False) -> bool:
        """Put the process back as it was. Returns whether another rank failed before this one."""
        self._heartbeat.finish(failed)
        another_failed, World.current = self._heartbeat.another_failed, None
        # A group's connections close, and its threads end, only once nothing refers to it.
        del self._group, self._heartbeat
        self._undo.close()
        return another_failed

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
        # A gather sends one item to all.
        packed = {key: pickle.dumps(item) for key, item in {id(x): x for x in outgoing}.items()}
        parcels = [packed[id(item)] for item in outgoing]
        sent = torch.tensor([len(parcel) for parcel in parcels])
        due = torch.empty_like(sent)
        dist.all_to_all_single(due, sent, group=self._group)
        inbox = torch.empty(int(due.sum()), dtype=torch.uint8)
        outbox = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        dist.all_to_all_single(inbox, outbox, due.tolist(), sent.tolist(), group=self._group)
        return [pickle.loads(parcel.numpy().data) for parcel in inbox.split(due.tolist())]

    def any(self, condition: bool) -> bool:
        if self.size == 1:
            return bool(condition)
        flag = torch.tensor(int(condition))
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag)

    def add_up(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor on this rank's device with its sum over the ranks."""
        dist.all_reduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor on this rank's device with rank 0's."""
        dist.broadcast(tensor, 0)

    def each(self, action: Callable[[], T], is_users: bool = False) -> T:
        """Run `action` on every rank. If it fails on any, all raise.

        A `UserError`, or an `OSError` of our own code, becomes a `SharedError`. Any other exception
        stays itself on the rank that it struck.
        """
        result, failure, complaint = None, None, None
        try:
            result = action()
        except _AlreadyShared:
            raise
        except Exception as error:
            failure, complaint = error, describe_error(error)
        complaints = self.gather(complaint)
        if failure and not isinstance(failure, UserError if is_users else UserError | OSError):
            self.shared_error = failure
            raise failure
        for rank, found in enumerate(complaints):
            if found:
                where = f"rank {rank} on {self.hosts[rank]}: " if rank else ""
                raise SharedError(where + found) from (failure and (failure.__cause__ or failure))
        return result  # type: ignore[return-value]

    def require_all(self, complaint: str) -> None:
        """Inside `each`: raise on all ranks, instead of hanging, unless all get here."""
        if any(found != complaint for found in self.gather(complaint)):
            raise _AlreadyShared(complaint)

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or its error."""
        result = self.each(lambda: action() if self.is_first else None)
        return self.gather(result)[0]  # type: ignore[return-value]

    def _for_deepspeed(self) -> dict[str, str | None]:
        """It reads these variables, whichever launcher ran."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.device.index or 0),
            # It would insist that this equals LOCAL_RANK, which is 0 on every CPU rank.
            "OMPI_COMM_WORLD_LOCAL_RANK": None,
            "DS_ACCELERATOR": self.device.type,
        }

    def _start_process_group(
        self, placement: Placement, seconds: float, meeting: int, undo: ExitStack
    ) -> None:
        store, interfaces = meet(placement, seconds, meeting)
        undo.enter_context(variables(interfaces))
        # torch replaces it.
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        with deadline(self.rank, seconds):
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE
            )
        undo.callback(_end_process_group)

    def _new_group(self, timeout: timedelta, undo: ExitStack) -> dist.ProcessGroup:
        group = dist.new_group(backend="gloo", timeout=timeout)
        undo.callback(dist.destroy_process_group, group)
        return group

    def _own_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total // self.hosts.count(self.hosts[self.rank])

    def _share_cores(self) -> None:
        """Ranks on the same cores divide them; torch would give each rank all of them."""
        process = psutil.Process()
        cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else []
        seat = self.hosts[self.rank], cores
        sharers = self.gather(seat).count(seat)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // sharers))


def _own_random_numbers(world: World) -> AbstractContextManager[None]:
    """A run seeds torch's generators, which belong to the caller."""
    return torch.random.fork_rng([world.device] if world.device.type == "cuda" else [])


def _placement() -> Placement:
    if not dist.is_initialized():
        return find_placement()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return Placement("the script's own group", dist.get_rank(), dist.get_world_size(), local_rank)


def _end_process_group() -> None:
    # DeepSpeed keeps a copy of the group, which only its own function drops.
    comm = sys.modules.get("deepspeed.comm")
    (comm if comm and comm.is_initialized() else dist).destroy_process_group()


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
