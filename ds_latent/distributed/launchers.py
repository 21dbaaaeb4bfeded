"""Learn this process's place in the job from whichever launcher started it."""

import os
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import psutil

from ds_latent.common.errors import UserError, first_line

_MPI_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
_MPI_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_job: str | None = None
    """Where all ranks share a machine: a name that they, and no other job, know."""
    master: tuple[str, int] | None = None
    """Otherwise: where rank 0 listens."""


def rank_hint(environ: Mapping[str, str] = os.environ) -> int:
    """The rank, for messages that come before the ranks have met."""
    names = ("RANK", *_MPI_RANK, "SLURM_PROCID")
    return next((int(environ[name]) for name in names if environ.get(name, "").isdigit()), 0)


def size_hint(environ: Mapping[str, str] = os.environ) -> int:
    """How many ranks the innermost launcher started."""
    names = ("WORLD_SIZE",) if "RANK" in environ else (*_MPI_SIZE, "SLURM_STEP_NUM_TASKS")
    return next((int(environ[name]) for name in names if environ.get(name, "").isdigit()), 1)


def find_placement(environ: Mapping[str, str] = os.environ) -> Placement:
    # The innermost launcher decides: torchrun and mpirun both run inside Slurm steps.
    try:
        if "RANK" in environ:
            return _from_rank_variables(environ)
        if _started_by_mpi(environ):
            promised = next(int(environ[name]) for name in _MPI_SIZE if name in environ)
            return _from_mpi(promised, environ.get("MASTER_ADDR"), environ.get("MASTER_PORT"))
        if "SLURM_PROCID" in environ:
            return _from_slurm(environ)
    except KeyError as error:
        raise UserError(f"the launcher set a rank but not {error.args[0]}") from None
    return Placement("python")


def _started_by_mpi(environ: Mapping[str, str]) -> bool:
    # `srun --mpi=pmi2` sets PMI_RANK too, and needs no MPI library.
    return "OMPI_COMM_WORLD_RANK" in environ or {"PMI_RANK", "MPI_LOCALRANKID"} <= environ.keys()


def _from_rank_variables(environ: Mapping[str, str]) -> Placement:
    rank, size = int(environ["RANK"]), int(environ["WORLD_SIZE"])
    local_rank = int(environ.get("LOCAL_RANK", 0))
    if size == 1 or environ.get("LOCAL_SIZE") == str(size):
        parent = psutil.Process(os.getppid())
        launcher = "deepspeed" if "CROSS_RANK" in environ else "--nproc"
        job = f"{parent.pid}-{parent.create_time():.0f}"
        return Placement(launcher, rank, size, local_rank, local_job=job)
    launcher = "deepspeed" if "CROSS_RANK" in environ else "rank variables"
    launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in environ else launcher
    master = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    return Placement(launcher, rank, size, local_rank, master=master)


def _from_slurm(environ: Mapping[str, str]) -> Placement:
    if "SLURM_STEP_NUM_TASKS" not in environ:
        if int(environ.get("SLURM_NTASKS", 1)) > 1:
            raise UserError(
                f"Slurm allocated {environ['SLURM_NTASKS']} tasks, but this command runs once. "
                "Start it with srun, or with `--nproc N` to use this machine alone."
            )
        return Placement("python")
    rank, size = int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"])
    local_rank = int(environ["SLURM_LOCALID"])
    job, step = int(environ["SLURM_JOB_ID"]), int(environ["SLURM_STEP_ID"])
    if environ["SLURM_STEP_NUM_NODES"] == "1":
        # Job ids come round again, and a killed job leaves its file; srun's port tells them apart.
        launch = environ.get("SLURM_RESTART_COUNT", 0), environ.get("SLURM_SRUN_COMM_PORT", 0)
        name = f"slurm-{job}-{step}-{launch[0]}-{launch[1]}"
        return Placement("srun", rank, size, local_rank, local_job=name)
    host = environ.get("MASTER_ADDR") or _first_host(environ["SLURM_STEP_NODELIST"])
    # Below the ports that Linux hands out by itself, and distinct for jobs that share a node.
    port = int(environ.get("MASTER_PORT", 20000 + (job * 16 + step) % 12000))
    return Placement("srun", rank, size, local_rank, master=(host, port))


def _first_host(node_list: str) -> str:
    command = ["scontrol", "show", "hostnames", node_list]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"cannot expand {node_list} ({error}); set MASTER_ADDR") from None


@cache  # MPI can be started only once in a process.
def _from_mpi(promised: int, master_host: str | None, master_port: str | None) -> Placement:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"started by MPI, but mpi4py does not load ({first_line(error)}). "
            "Install the `mpi` extra and load the MPI library that mpirun belongs to."
        ) from None
    ranks = MPI.COMM_WORLD
    if ranks.size != promised:
        raise UserError(
            f"mpirun started {promised} ranks, but mpi4py sees {ranks.size}: "
            "it loaded another MPI library than mpirun's"
        )
    rank, size = ranks.rank, ranks.size
    hosts = ranks.allgather(socket.gethostname())
    job, port = ranks.bcast((f"mpi-{os.urandom(8).hex()}", _free_port()))
    # From here on the ranks talk through torch.
    MPI.Finalize()
    local_rank = hosts[:rank].count(hosts[rank])
    if len(set(hosts)) == 1:
        return Placement("mpi", rank, size, local_rank, local_job=job)
    master = master_host or hosts[0], int(master_port or port)
    return Placement("mpi", rank, size, local_rank, master=master)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
