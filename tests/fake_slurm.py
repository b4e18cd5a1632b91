"""A stand-in for Slurm. Its commands keep a queue in a folder, and `Cluster.run` really runs the jobs."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = ("sbatch", "squeue", "scancel", "scontrol", "srun")


def command(name, arguments, queue):
    options = dict(
        argument.removeprefix("--").partition("=")[::2] for argument in arguments if argument.startswith("--")
    )
    words = [argument for argument in arguments if not argument.startswith("--")]
    if name == "sbatch":
        if options.get("job-name") == os.environ.get("FAKE_SLURM_REFUSES"):
            sys.exit("sbatch: error: QOSMaxSubmitJobPerUserLimit")
        number = 101 + len(list(queue.glob("*.job")))
        (queue / f"{number}.job").write_text(json.dumps(options | {"script": Path(words[0]).read_text()}))
        (queue / f"{number}.waiting").touch()
        print(f"{number};cluster")
    elif name == "squeue" and "jobs" in options:
        print("COMPLETING" if (queue / f"{options['jobs']}.cancelled").exists() else "RUNNING")
    elif name == "squeue":
        print(*(path.stem for path in queue.glob("*.waiting")), sep="\n")
    elif name == "scancel":
        for number in words:
            (queue / f"{number}.waiting").unlink()
    elif name == "scontrol":
        assert words[0] == "requeue"
        (queue / f"{words[1]}.waiting").touch()
    else:  # srun, with each task on a node of its own
        ranks = [{"SLURM_PROCID": str(rank), "SLURM_LOCALID": "0"} for rank in range(int(os.environ["SLURM_NTASKS"]))]
        tasks = [subprocess.Popen(arguments[arguments.index(words[0]) :], env=os.environ | rank) for rank in ranks]
        for stop in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(stop, lambda number, _: [task.send_signal(number) for task in tasks])
        sys.exit(max(task.wait() for task in tasks))


class Cluster:
    def __init__(self, folder, monkeypatch):
        self.queue, self.finished = folder, set()
        folder.mkdir()
        for name in COMMANDS:
            (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" {name} "{folder}" "$@"\n')
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def waiting(self):
        numbers = sorted(path.stem for path in self.queue.glob("*.waiting"))
        return {number: json.loads((self.queue / f"{number}.job").read_text()) for number in numbers}

    def ready(self):
        """The last job whose dependencies are met: a missing dependency then shows."""
        jobs = self.waiting().items()
        return [number for number, job in jobs if set(job.get("dependency", "").split(":")[1:]) <= self.finished][-1]

    def run(self, number, interrupt=None):
        """Run one job, and return its status. `interrupt` is a signal, and a test for when to send it."""
        job = self.waiting()[number]
        (self.queue / f"{number}.waiting").unlink()
        tasks = int(job["nodes"]) * int(job["ntasks-per-node"])
        variables = {
            "SLURM_JOB_ID": number,
            "SLURM_NTASKS": str(tasks),
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        }
        with open(job["output"].replace("%%", "%"), "a") as log:
            process = subprocess.Popen(
                ["bash", "-c", job["script"]], env=os.environ | variables, cwd="/", stdout=log, stderr=log
            )
        while interrupt and process.poll() is None and not interrupt[1]():
            time.sleep(0.005)
        if interrupt:
            process.send_signal(interrupt[0])
        if process.wait(timeout=600) == 0:
            self.finished.add(number)
        return process.returncode


if __name__ == "__main__":
    command(sys.argv[1], sys.argv[3:], Path(sys.argv[2]))
