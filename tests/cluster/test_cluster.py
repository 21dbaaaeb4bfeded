"""The shipped launch files on a real cluster of network namespaces: `make test-cluster`."""

import re
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import yaml
from support.runs import (
    BIN,
    REPOSITORY,
    REWARDS,
    assert_same_run,
    execute,
    flags,
    metrics,
    started,
    steps_done,
    train,
    wait_until,
)

from ds_latent.common.errors import EXIT_FAILED, EXIT_REFUSED
from ds_latent.distributed.heartbeat import SILENCE_SECONDS

LAUNCH = REPOSITORY / "launch"
TOOL = REPOSITORY / "tools/local_cluster.sh"
# The sbatch file's resources, cut down to this cluster.
SBATCH = ["sbatch", "--parsable", "--ntasks-per-node=1", "--gres=none", "--cpus-per-task=1"]
SRUN = ["srun", "--nodes=2", "ds-latent"]
TWO_HOSTS = r"2 ranks \({}\)\. node1: rank 0 on cpu x\d+; node2: rank 1 on cpu"


class Cluster:
    def __init__(self, folder):
        self.folder, self.local = folder, folder / "local"

    def on(self, host, *command):
        return TOOL, "on", self.folder, host, *command

    def run(self, *command, host="head", **options):
        return execute(*self.on(host, *command), **options)

    def state(self, job):
        return re.search(r"JobState=(\w+)", self.run("scontrol", "show", "job", job))[1]

    def ranks_alive(self):
        found = (
            self.run("pgrep", "-f", "ds.latent", host=h, status=None) for h in ("node1", "node2")
        )
        return "".join(found).split()


@pytest.fixture(scope="module")
def cluster():
    # Short, since a socket's path is limited.
    with tempfile.TemporaryDirectory(prefix="cluster-") as folder:
        execute(TOOL, "up", folder)
        yield Cluster(Path(folder))
        execute(TOOL, "down", folder)


@pytest.fixture(autouse=True)
def _leave_no_job(cluster):
    yield
    cluster.run("scancel", "--partition=main")


@pytest.mark.parametrize(
    ("script", "launcher"), [("deepspeed.sh", "deepspeed"), ("mpirun.sh", "mpi")]
)
def test_a_launch_script_trains_across_hosts(cluster, on_ranks, recipe, tmp_path, script, launcher):
    (tmp_path / ".deepspeed_env").write_text("OMP_NUM_THREADS=1\nCUDA_VISIBLE_DEVICES=-1\n")
    changes = {"engine.zero_stage": 3}
    settings = recipe("rl", "run", changes)
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(settings))
    # MPI would otherwise try shared memory, since the hosts have one kernel.
    env = {"UCX_TLS": "tcp,self", "MPIR_CVAR_NOLOCAL": "1"}
    output = cluster.run(LAUNCH / script, "rl", "--config", "my.yaml", cwd=tmp_path, env=env)
    assert re.search(TWO_HOSTS.format(launcher), output), output
    on_ranks(2, train, "rl", recipe("rl", "expected", changes))
    assert_same_run(tmp_path / "run", tmp_path / "expected")


@pytest.mark.parametrize("hosts", [["node1", "node2"], ["node1"]], ids=len)
def test_arguments_pass_the_deepspeed_launcher_unchanged(cluster, recipe, tmp_path, hosts):
    """With one host, DeepSpeed uses neither pdsh nor a shell."""
    shutil.copytree(LAUNCH, tmp_path / "launch")
    (tmp_path / "launch/hostfile").write_text("".join(f"{host} slots=1\n" for host in hosts))
    (tmp_path / ".deepspeed_env").write_text("OMP_NUM_THREADS=1\nCUDA_VISIBLE_DEVICES=-1\n")
    run = tmp_path / "a  \"b\" 'c' $HOME `id` * %h %% {d,e} #;\\ é\nf"
    awkward = {
        "run.dir": str(run),
        "data.columns.question": "{question}",
        "reward.functions": [{"name": f"{REWARDS}:constant", "weight": 0.5}],
    }
    words = flags(recipe("rl", "run", awkward | {"train.steps": 1}))
    cluster.run("launch/deepspeed.sh", "rl", *words, cwd=tmp_path, host="node1")
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["data"]["columns"]["question"] == "{question}"
    assert config["reward"]["functions"] == awkward["reward.functions"]


def test_torchrun_trains_across_hosts(cluster, recipe, tmp_path):
    words = ["torchrun", "--nnodes=2", "--master-addr=node1", "-m", "ds_latent", "sft"]
    words += flags(recipe("sft"))
    with started(*cluster.on("node2", words[0], "--node-rank=1", *words[1:])) as second:
        output = cluster.run(words[0], "--node-rank=0", *words[1:], host="node1")
        assert second.wait(30) == 0
    assert re.search(TWO_HOSTS.format("torchrun"), output), output
    assert steps_done(tmp_path / "run") == 4


def test_a_slurm_job_stops_on_its_warning_requeues_and_finishes(
    cluster, on_ranks, recipe, tmp_path
):
    run, changes = tmp_path / "run", {"train.steps": 60}
    arguments = LAUNCH / "train.sbatch", "rl", *flags(recipe("rl", "run", changes))
    job = cluster.run(*SBATCH, *arguments, cwd=tmp_path).strip()
    wait_until(lambda: steps_done(run) > 0)
    # What --signal=USR1@N sends as the time limit nears.
    cluster.run("scancel", "--signal=USR1", job)
    wait_until(lambda: cluster.state(job) == "PENDING")
    stopped_at = steps_done(run)
    # Slurm holds a requeued job for two minutes, and revokes one that restarts within a second.
    time.sleep(5)
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_until(lambda: cluster.state(job) in ("COMPLETED", "FAILED"))
    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert cluster.state(job) == "COMPLETED", output
    assert len(re.findall(TWO_HOSTS.format("srun"), output)) == 2
    assert f"Stopped at step {stopped_at} of 60 by SIGUSR1" in output
    assert f"Resuming from step {stopped_at}" in output
    on_ranks(2, train, "rl", recipe("rl", "whole", changes))
    assert_same_run(run, tmp_path / "whole")


def test_a_slurm_job_that_takes_no_step_is_not_requeued(cluster, recipe, tmp_path):
    settings = recipe("rl", "run", {"run.max_minutes": 1e-6})
    job = cluster.run(
        *SBATCH, LAUNCH / "train.sbatch", "rl", *flags(settings), cwd=tmp_path
    ).strip()
    log = tmp_path / f"slurm-{job}.out"
    wait_until(lambda: log.exists() and cluster.state(job) in ("PENDING", "FAILED"))
    assert cluster.state(job) == "FAILED"
    assert re.search("Stopped at step 0 .*Not requeued", log.read_text(), re.DOTALL)


def test_a_cancelled_slurm_job_saves_and_stays_cancelled(cluster, recipe, tmp_path):
    arguments = LAUNCH / "train.sbatch", "rl", *flags(recipe("rl", "run", {"train.steps": 10**6}))
    job = cluster.run(*SBATCH, "--nodes=1", "--ntasks-per-node=2", *arguments, cwd=tmp_path).strip()
    wait_until(lambda: steps_done(tmp_path / "run") > 0)
    cluster.run("scancel", job)
    wait_until(lambda: not cluster.run("squeue", "--noheader"))
    assert cluster.state(job) == "CANCELLED"
    assert (tmp_path / f"run/checkpoints/step-{steps_done(tmp_path / 'run')}").is_dir()


def test_a_batch_script_that_forgets_srun_is_refused(cluster, recipe, tmp_path):
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(recipe("rl")))
    command = "sbatch", "--wait", "--nodes=2", "--ntasks=2", "--output=out"
    cluster.run(*command, "--wrap=ds-latent rl --config my.yaml", cwd=tmp_path, status=EXIT_REFUSED)
    assert "Slurm allocated 2 tasks, but this command runs once" in (tmp_path / "out").read_text()


def test_an_mpi_library_that_sees_fewer_ranks_is_refused(cluster, recipe):
    """Open MPI's variables, with MPICH as the library."""
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    output = cluster.run("ds-latent", "rl", *flags(recipe("rl")), env=env, status=EXIT_REFUSED)
    assert "mpirun started 2 ranks, but mpi4py sees 1" in output


def test_a_run_folder_that_is_not_shared_is_refused(cluster, recipe):
    settings = recipe("rl", "run", {"run.dir": str(cluster.local / "run")})
    output = cluster.run(*SRUN, "rl", *flags(settings), status=EXIT_REFUSED)
    assert re.search("rank 1 on node2: .* is not the folder that rank 0 sees", output)


def test_a_file_that_one_host_lacks_is_named_with_the_host(cluster, recipe, data):
    cluster.run("cp", data, cluster.local, host="node1")
    settings = recipe("rl", "run", {"data.train": str(cluster.local / data.name)})
    output = cluster.run(*SRUN, "rl", *flags(settings), status=EXIT_REFUSED)
    assert output.count("rank 1 on node2: cannot read") == 1


def test_check_runs_under_srun(cluster, recipe):
    assert "The check passed" in cluster.run(*SRUN, "check", *flags(recipe("rl")))


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(cluster, on_ranks, recipe, tmp_path):
    run, ballast = cluster.local / "filling", cluster.local / "ballast"

    def train_to(steps, status):
        changes = {"run.dir": str(run), "train.steps": steps, "checkpoint.every": 2}
        words = "ds-latent", "rl", *flags(recipe("rl", "run", changes)), "--nproc", 2
        return cluster.run(*words, host="node1", status=status)

    train_to(2, status=0)
    cluster.run("sh", "-c", f"cat /dev/zero >{ballast}; truncate -s -200K {ballast}", host="node1")
    output = train_to(4, status=EXIT_FAILED)
    assert re.search(r"cannot save step 4: the disk of .* is full\. Step 2 is intact", output), (
        output
    )
    assert "Traceback" not in output
    cluster.run("rm", ballast, host="node1")
    assert "Resuming from step 2" in train_to(4, status=0)
    cluster.run("mv", run, tmp_path / "run", host="node1")
    on_ranks(2, train, "rl", recipe("rl", "whole"))
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")


def test_after_prepare_a_hub_model_trains_without_a_network(cluster, data, tmp_path):
    settings = {"model.path": "distilbert/distilgpt2", "data.train": data, "train.steps": 1}
    settings |= {"run.dir": tmp_path / "run", "train.batch_size": 2, "eval.max_problems": 1}
    env = {"HF_HOME": str(tmp_path / "hub"), "DS_LATENT_CACHE": str(tmp_path / "cache")}
    words = flags(settings | {"prompt.max_answer_tokens": 4})
    assert "Ready for sft" in execute(BIN / "ds-latent", "prepare", *words, env=env)
    prepared = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").glob("*.json")}
    assert prepared
    assert "Finished" in cluster.run("ds-latent", "sft", *words, host="node1", env=env)
    assert {f: f.stat().st_mtime_ns for f in (tmp_path / "cache").glob("*.json")} == prepared
    shutil.rmtree(tmp_path)


def test_ranks_end_when_a_host_falls_silent(cluster, recipe, tmp_path):
    words = "ds-latent", "rl", *flags(recipe("rl", "run", {"train.steps": 10**6}))
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "29600"}
    with (
        started(*cluster.on("node1", *words), env=place | {"RANK": "0"}) as first,
        started(*cluster.on("node2", *words), env=place | {"RANK": "1"}) as second,
    ):
        wait_until(lambda: steps_done(tmp_path / "run") > 0)
        cluster.run("ip", "link", "set", "to-node2", "nomaster")
        try:
            for rank in (first, second):
                assert "lost contact" in rank.communicate(timeout=SILENCE_SECONDS + 15)[0]
        finally:
            cluster.run("ip", "link", "set", "to-node2", "master", "switch")
    assert not cluster.ranks_alive()
