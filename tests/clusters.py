"""Clusters of real processes on 127.0.0.1, which stop by themselves.

A TensorFlow server listens on every interface, so where the system allows it the processes share
a network namespace that has only the loopback interface.

    with Cluster(tmp_path, worker=2) as cluster:
        workers = [cluster.start("worker", i, program, argument) for i in range(2)]
        outputs = [worker.finish() for worker in workers]
"""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time

from tests.stacks import child_environment

LIFETIME_SECS = 400

# The alarm outlives `exec`, so a task ends even if the test that started it is killed.
_WITH_ALARM = f"""
import os, signal, sys
signal.alarm({LIFETIME_SECS})
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
_HOLD_NAMESPACE = "ip link set lo up && echo ready && exec cat"


class Task:
    """One Python process, with its output in a file."""

    def __init__(self, arguments, log, environment, prefix=()):
        self._log = log
        command = [*prefix, sys.executable, "-c", _WITH_ALARM, *map(str, arguments)]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def finish(self):
        """Waits for the process to succeed, and returns what it printed."""
        assert self.process.wait() == 0, self.output[-6000:]
        return self.output

    def wait_until(self, condition):
        """Waits for `condition()`, and fails if the process ends first."""
        while not condition():
            assert self.process.poll() is None or condition(), self.output[-6000:]
            time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """Starts tasks with a `TF_CONFIG` of `jobs` (name=count), and kills them on leaving."""

    def __init__(self, log_dir, **jobs):
        ports = iter(_free_ports(sum(jobs.values())))
        self.addresses = {
            job: [f"127.0.0.1:{next(ports)}" for _ in range(count)] for job, count in jobs.items()
        }
        self._log_dir, self._tasks = log_dir, []

    def __enter__(self):
        self._exits = contextlib.ExitStack()
        self._prefix = self._exits.enter_context(_loopback_only())
        return self

    def __exit__(self, *_):
        with self._exits:
            for task in self._tasks:
                task.kill()

    def start(self, job, index, *arguments, **variables):
        """Runs `python *arguments` as one task. A task that has ended can be started again."""
        config = {"cluster": self.addresses, "task": {"type": job, "index": index}}
        environment = child_environment(**{"TF_CONFIG": json.dumps(config)} | variables)
        direct = {key: value for key, value in environment.items() if "proxy" not in key.lower()}
        log = self._log_dir / f"{len(self._tasks)}-{job}-{index}.log"
        self._tasks.append(Task(arguments, log, direct, self._prefix))
        return self._tasks[-1]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


@contextlib.contextmanager
def _loopback_only():
    """The prefix that runs a command in a new namespace; empty where there can be none."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        yield []
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["unshare", "-n", "sh", "-c", _HOLD_NAMESPACE], **pipes) as holder:
        prefix = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        allowed = holder.stdout.readline() and subprocess.run([*prefix, "true"]).returncode == 0
        yield prefix if allowed else []
