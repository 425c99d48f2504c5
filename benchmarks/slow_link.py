"""One worker against two on a slow link, mirrored and periodic; and what `doctor` foresees.

    sudo python benchmarks/slow_link.py MULTI30K_FOLDER WORK_FOLDER

Each worker has a core and a network namespace of its own, so this needs Linux, root, iproute2
and two quiet cores. Runs that WORK_FOLDER already holds are not repeated.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ADDRESSES = ("10.77.0.1", "10.77.0.2")
STEPS = 1500


@contextlib.contextmanager
def two_hosts(rate):
    """Yield two network namespaces, joined by a link of that rate each way, or an unlimited one."""
    hosts = [f"tfmgpu-{os.getpid()}-{number}" for number in range(2)]

    def run(command):
        subprocess.run(command.split(), check=True)

    with contextlib.ExitStack() as stack:
        for host in hosts:
            run(f"ip netns add {host}")
            stack.callback(run, f"ip netns delete {host}")
        run(f"ip link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            run(f"ip -n {host} address add {address}/24 dev wire")
            run(f"ip -n {host} link set lo up")
            run(f"ip -n {host} link set wire up")
            if rate:
                run(
                    f"tc -n {host} qdisc add dev wire root tbf rate {rate} burst 128kb latency 50ms"
                )
        yield hosts


def tfmgpu(words, workers, rate, until=lambda: False):
    """Run a command on so many workers, to its end or `until`, and return the chief's output."""
    cores, processes = sorted(os.sched_getaffinity(0)), []
    cluster = {"worker": [f"{address}:2222" for address in ADDRESSES]}
    with two_hosts(rate) as hosts:
        try:
            for rank in range(workers):
                config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
                env = os.environ | ({"TF_CONFIG": json.dumps(config)} if workers > 1 else {})
                place = ["ip", "netns", "exec", hosts[rank], "taskset", "-c", str(cores[rank])]
                command = [*place, sys.executable, "-m", "tfmgpu", *words]
                processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
            while processes[0].poll() is None and not until():
                time.sleep(1)
            processes[0].terminate()  # All workers then save and stop.
            output = [process.communicate()[0] for process in processes][0]
        finally:
            for process in processes:
                process.kill()
    if any(process.returncode not in (0, -signal.SIGTERM) for process in processes):
        sys.exit(f"tfmgpu {words[0]} failed.")
    return output


def lines(run, split):
    file = run / "metrics.jsonl"
    found = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [line for line in found if line["split"] == split]


def throughput(run):
    """Return tokens a second by the clock after the first log line, with evaluation and saving."""
    first, *_, last = lines(run, "train")
    return (last["tokens"] - first["tokens"]) / (last["wall_s"] - first["wall_s"])


def reached(run, loss):
    """Return the seconds and steps at which the dev loss fell to `loss`, between evaluations."""
    dev = lines(run, "dev")
    for before, after in zip(dev, dev[1:], strict=False):
        if after["loss"] <= loss:
            way = (before["loss"] - loss) / (before["loss"] - after["loss"])
            return [before[key] + way * (after[key] - before[key]) for key in ("wall_s", "step")]
    return None


def plot(runs, target, file):
    chart = Figure(figsize=(7, 4), layout="constrained")
    axes = chart.subplots()
    for label, run in runs.items():
        points = np.array([(line["wall_s"] / 60, line["loss"]) for line in lines(run, "dev")])
        axes.plot(*points.T, marker="o", markersize=4, label=label)
    axes.axhline(target, color="grey", linewidth=0.8, linestyle=":")
    axes.set(xlabel="minutes", ylabel="dev loss", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    chart.savefig(file, dpi=110)


def main(corpus, work, rate, mirrored_steps, with_doctor):
    job = [
        *("--problem=translate", "--vocab_size=8000", f"--data_dir={work / 'data'}"),
        *("--train", *(str(corpus / f"train.{side}.gz") for side in ("en", "de"))),
        *("--dev", *(str(corpus / f"val.{side}.gz") for side in ("en", "de"))),
    ]
    tfmgpu(["datagen", *job], 1, None)
    job += ["--hparams_set=transformer_bench", "--reuse_data"]

    def train(name, workers, link, *flags, until=lambda run: False):
        run, done = work / name, work / f"{name}.done"
        if not done.exists():
            shutil.rmtree(run, ignore_errors=True)
            tfmgpu(
                ["train", *job, f"--output_dir={run}", *flags], workers, link, lambda: until(run)
            )
            done.touch()
        return run

    whole = f"--train_steps={STEPS}"
    alone = train("alone", 1, None, whole)
    target, seconds = (lines(alone, "dev")[-1][key] for key in ("loss", "wall_s"))
    periodic = train(
        "periodic", 2, rate, whole, "--strategy=periodic", until=lambda run: reached(run, target)
    )
    halves = f"--train_steps={mirrored_steps}", f"--eval_every={mirrored_steps // 2}"
    mirrored = train("mirrored", 2, rate, *halves, f"--log_every={max(mirrored_steps // 10, 1)}")
    runs = {"one worker": alone, "two, mirrored": mirrored, "two, periodic": periodic}
    plot(runs, target, work / "slow-link.png")
    for label, run in runs.items():
        speed = throughput(run)
        print(f"{label}: {speed:,.0f} tokens/s, {speed / throughput(alone):.2f}x one worker's.")
    print(f"One worker has dev loss {target:.3f} after {STEPS:,} steps and {seconds:.0f} s.")
    if when := reached(periodic, target):
        print(
            f"Periodic: {when[1]:,.0f} steps and {when[0]:.0f} s, {seconds / when[0]:.2f}x sooner."
        )
    else:
        print("Periodic does not get there in as many steps.")

    if with_doctor:
        brief = "--train_steps=60", "--log_every=10"
        real = {
            (rate, "mirrored"): mirrored,
            (rate, "periodic"): periodic,
            (None, "mirrored"): train("fast-mirrored", 2, None, *brief),
            (None, "periodic"): train("fast-periodic", 2, None, *brief, "--strategy=periodic"),
        }
        found = {
            link: json.loads(tfmgpu(["doctor", *job, "--json"], 2, link)) for link in (rate, None)
        }
        for (link, strategy), run in real.items():
            foreseen = found[link]["predicted"][strategy]["2"]["throughput"]
            print(
                f"doctor, {link or 'unlimited'} ({found[link]['bottleneck']}), {strategy}: "
                f"predicted {foreseen:,.0f} tokens/s, {foreseen / throughput(run):.2f}x the run's."
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", type=Path, help="holds {train,val}.{en,de}.gz")
    parser.add_argument("work", type=Path, help="takes the data, the runs and the plot")
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--mirrored_steps", type=int, default=50)
    parser.add_argument("--with_doctor", action="store_true")
    main(**vars(parser.parse_args()))
