"""Finding the cluster from what TF_CONFIG, Slurm and mpiexec put in the environment."""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver

from tests.cluster.workers import isolated
from tfmgpu import Error
from tfmgpu.cluster import addresses, discovery, find_cluster

SRUN = {
    "SLURM_JOB_ID": 4711,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 5,
    "SLURM_STEP_NODELIST": "gpu[09-10],big",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": 3,
    "SLURM_NODEID": 1,
    "SLURM_LOCALID": 1,
}


def mpi(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": v for name, v in values.items()} | {"PMIX_NAMESPACE": 7}


def tf_config(kind="worker", index=0, **jobs):
    return json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}})


@pytest.fixture
def find(monkeypatch):
    def find(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return find_cluster()

    return find


def place(cluster):
    return cluster.rank, cluster.size, cluster.local_rank, cluster.local_size


def test_tf_config_puts_the_chief_first(find):
    jobs = {"worker": ["b:1", "a:2"], "chief": ["a:1"], "evaluator": ["c:1"]}
    cluster = find(TF_CONFIG=tf_config("worker", 1, **jobs))
    assert place(cluster) == (2, 3, 1, 2) and cluster.addresses == ("a:1", "b:1", "a:2")
    assert not cluster.is_chief and find(TF_CONFIG=tf_config("chief", "0", **jobs)).is_chief
    assert find(TF_CONFIG=tf_config("evaluator", **jobs)) is None
    loopback = ["localhost:1", "127.0.0.1:2", "[::1]:3"]
    assert place(find(TF_CONFIG=tf_config(index=2, worker=loopback))) == (2, 3, 2, 3)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"TF_CONFIG": ""},
        {"TF_CONFIG": "{}"},
        {"TF_CONFIG": tf_config(worker=["a:1"])} | SRUN,
        mpi(0, 1, 0, 1),
        SRUN | {"SLURM_STEP_NUM_TASKS": 1},
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_JOB_NODELIST": "a,b"},  # Not under srun.
    ],
)
def test_one_task_is_no_cluster(find, variables):
    assert find(**variables) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{'cluster': {}}", "double quotes"),
        ("[]", "not a JSON object"),
        ('{"cluster": {"worker": "a:1,b:1"}}', "list of addresses"),
        ('{"cluster": {"worker": ["a:1", "b:1"]}}', '"task"'),
        ('{"task": {"type": "worker", "index": 1}}', 'no "cluster"'),
        (tf_config(index=2, worker=["a:1", "b:1"]), "not one of those"),
        (tf_config(index=-1, worker=["a:1", "b:1"]), "not one of those"),
        (tf_config(worker=["a:1", "b"]), "host:port"),
        (tf_config(worker=["a:1", "b:70000"]), "host:port"),
        (tf_config(worker=["a:1", "a:1"]), "same address"),
        (tf_config(workers=["a:1", "b:1"]), "'workers'"),
        (tf_config(worker=["a:1"], ps=["b:1"]), "parameter servers"),
    ],
)
def test_a_faulty_tf_config_is_explained(find, text, cause):
    with pytest.raises(Error, match=f"TF_CONFIG cannot be used.*{cause}"):
        find(TF_CONFIG=text)


def test_slurm(find):
    cluster = find(**SRUN)
    hosts, ports = zip(*map(addresses.split_address, cluster.addresses), strict=True)
    assert place(cluster) == (3, 5, 1, 2) and hosts == ("gpu09", "gpu09", "gpu10", "gpu10", "big")
    assert [port - ports[0] for port in ports] == [0, 1, 0, 1, 0]
    assert find(SLURM_PROCID=4).rank == 3  # Under --distribution=cyclic.
    assert find(SLURM_STEP_ID=1).addresses != cluster.addresses
    assert find(TFMGPU_PORT=2222).addresses[3] == "gpu10:2223"
    with pytest.raises(Error, match="TFMGPU_PORT"):
        assert find(TFMGPU_PORT="high").addresses
    with pytest.raises(Error, match="do not add up"):
        find(SLURM_STEP_TASKS_PER_NODE="5")


@pytest.mark.parametrize(
    ("has_terminal", "script", "is_cluster"),
    [
        (True, "{program}; true", False),  # Typed at the prompt of `srun --pty bash`.
        (True, "setsid --wait {program} </dev/null; true", False),  # A notebook started there.
        (True, "SLURM_TASK_PID=0 {program}; true", False),  # A container started there.
        (True, "exec {program}", True),  # `srun --pty python train.py`
        (False, "exec {program}", True),  # `srun python train.py`, typed at that prompt.
        (False, "{program}; true", True),  # `srun train.sh`, typed there.
    ],
)
def test_an_interactive_slurm_shell_is_one_process_and_its_steps_are_clusters(
    has_terminal, script, is_cluster, tmp_path
):
    code = "import tfmgpu.cluster as c; print(bool(c.find_cluster()), file=open('found', 'w'))"
    script = script.format(program=shlex.join([sys.executable, "-c", code]))
    variables = {name: str(value) for name, value in (SRUN | {"SLURM_PTY_PORT": 40001}).items()}
    # As Slurm starts a task: in a session of its own, which with --pty has a terminal.
    ours, theirs = os.openpty()
    with os.fdopen(ours), os.fdopen(theirs) as terminal:
        subprocess.run(
            ["setsid", "--wait", *(["--ctty"] if has_terminal else [])]
            + ["sh", "-c", f"export SLURM_TASK_PID=$$; {script}"],
            stdin=terminal if has_terminal else subprocess.DEVNULL,
            env=os.environ | variables,
            cwd=tmp_path,
            check=True,
            timeout=60,
        )
    assert (tmp_path / "found").read_text() == f"{is_cluster}\n"


def test_host_lists_expand_as_tensorflow_expands_them():
    generator = random.Random(0)

    def numbers():
        width, first = generator.choice([1, 2, 3]), generator.randrange(12)
        last = f"-{first + generator.randrange(4):0{width}}" * generator.randrange(2)
        return f"{first:0{width}}{last}"

    def host():
        ranges = ",".join(numbers() for _ in range(generator.randint(1, 3)))
        return generator.choice(["n", "gpu-a", "r1.x"]) + f"[{ranges}]" * generator.randrange(2)

    for _ in range(200):
        text = ",".join(host() for _ in range(generator.randint(1, 3)))
        assert addresses.expand_hosts(text) == slurm_cluster_resolver.expand_hostlist(text)
    assert addresses.expand_hosts("r[1-2]n[3,5]-ib") == ["r1n3-ib", "r1n5-ib", "r2n3-ib", "r2n5-ib"]
    for text in ("", "a[1", "a[3-1]", "a,,b", "a[0-999999999]"):
        with pytest.raises(ValueError, match="hosts"):
            addresses.expand_hosts(text)


def test_mpiexec_on_several_hosts_asks_mpi(find, monkeypatch):
    monkeypatch.setattr(discovery, "_ask_mpi", discovery._ask_mpi.__wrapped__)
    cluster = find(**SRUN, **mpi(2, 3, 0, 1), TFMGPU_PORT=2222)
    assert place(cluster) == (2, 3, 0, 1)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(Error, match="pip install mpi4py"):
        assert cluster.addresses
    world = SimpleNamespace(bcast=str, allgather=lambda _: ["a", "a", "b"])
    monkeypatch.setitem(
        sys.modules, "mpi4py", SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=world))
    )
    assert cluster.addresses == ("a:2222", "a:2223", "b:2222")


@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs mpiexec")
def test_under_a_real_mpiexec_and_without_tensorflow(tmp_path):
    script = (
        "import sys, tfmgpu.cluster; c = tfmgpu.cluster.find_cluster();"
        "print(c.size, *c.addresses, 'tensorflow' in sys.modules, file=open(str(c.rank), 'w'))"
    )
    command = ["mpiexec", "--allow-run-as-root", "--oversubscribe", "-np", 3, sys.executable]
    subprocess.run(isolated([*command, "-c", script]), cwd=tmp_path, check=True)
    (line,) = {(tmp_path / str(rank)).read_text() for rank in range(3)}
    size, *found, imported = line.split()
    assert (size, len(set(found)), imported) == ("3", 3, "False")


def test_gpus_that_slurm_has_dealt_out_are_not_divided_again(find):
    assert find(**SRUN).own_gpus([0, 1, 2, 3]) == [2, 3]
    assert find(SLURM_TRES_PER_TASK="cpu=4,gres/gpu=2").own_gpus([0, 1]) == [0, 1]
    assert find(SLURM_TRES_BIND="gres/gpu:none").own_gpus([0, 1]) == [1]
