"""Real servers on loopback, each ended by its own process id."""

import contextlib
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support import ROOT, wait_for

from tcm_ray.cluster.connection import write_private_home

RAY = str(Path(sys.executable).with_name("ray"))
HAS_SEAWEED = shutil.which("weed") is not None


def free_port():
    """Outside the ranges that Ray's workers and the kernel hand out; SeaweedFS also takes the port 10,000 above."""
    while True:
        port = random.SystemRandom().randrange(20_000, 22_700)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 10_000)).close()
            return port


def end_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class S3Server:
    """SeaweedFS where it is installed, and moto's server where not."""

    def __init__(self, folder):
        import boto3  # here, so that the other tests run on a machine without it
        from botocore.config import Config

        self.directory, self.ports = folder, [free_port() for _ in range(4)]
        self.url = f"http://127.0.0.1:{self.ports[0]}"
        self.client = boto3.client("s3", endpoint_url=self.url, config=Config(retries={"total_max_attempts": 1}))

    def command(self, host="127.0.0.1"):
        s3, master, volume, filer = self.ports
        if not HAS_SEAWEED:
            return [sys.executable, "-m", "moto.server", "-H", host, "-p", str(s3)]
        flags = f"-ip={host} -ip.bind={host} -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=256"
        flags += f" -volume.max=64 -volume.preStopSeconds=0 -s3 -s3.port={s3} -s3.port.iceberg=0"
        flags += f" -master.port={master} -volume.port={volume} -filer.port={filer}"
        return ["weed", "server", f"-dir={self.directory}", *flags.split()]

    def start(self):
        with open(self.directory / "server.log", "a") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.directory)
        wait_for(self._accepts_writes, 90, (self.directory / "server.log").read_text)

    def _accepts_writes(self):
        with contextlib.suppress(Exception):
            self.client.create_bucket(Bucket="tests")
        with contextlib.suppress(Exception):
            return self.client.put_object(Bucket="tests", Key="ready", Body=bytes(1000))

    def stop(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        end_tree(self.process)

    def folder(self, name):
        return f"s3://tests/{name}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        end_tree(self.process)


class RayHead:
    """`ray start --head` in the checkout, with a private home, token and ports."""

    def __init__(self, cpus, dashboard=False, flags=(), environment=None):
        self.home = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        write_private_home(self.home.name)
        port, self.dashboard_port, self.metrics_port = free_port(), free_port(), free_port()
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.client_environment = token | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.environment = inherited | token | {"HOME": self.home.name, "RAY_TMPDIR": self.home.name}
        self.environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | (environment or {})
        options = f"--port={port} --num-cpus={cpus} --object-store-memory=200000000 --include-dashboard={dashboard}"
        options += f" --dashboard-port={self.dashboard_port} --metrics-export-port={self.metrics_port}"
        options += f" --dashboard-agent-listen-port={free_port()} --ray-client-server-port={free_port()}"
        options += " --min-worker-port=0 --max-worker-port=0 --disable-usage-stats"
        self.command = [RAY, "start", "--head", "--block", *options.split(), *flags]
        self.log = Path(self.home.name, "head.log")

    def __enter__(self):
        with self.log.open("w") as log:
            environment = self.environment | {"PYTHONUNBUFFERED": "1"}
            self.process = subprocess.Popen(self.command, env=environment, stdout=log, stderr=log, cwd=ROOT)
        wait_for(lambda: "--block" in self.log.read_text() or self.process.poll() is not None, 120, self.log.read_text)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *error):
        end_tree(self.process)
        self.home.cleanup()

    def processes(self, title):
        return processes_below(self.process.pid, title)

    def _dashboard_listens(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.dashboard_port)):
            return True

    def submit(self, *arguments):
        wait_for(
            self._dashboard_listens, 90, lambda: next(Path(self.home.name).rglob("dashboard.log")).read_text()[-3000:]
        )
        address = {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}"}
        command = [RAY, "job", "submit", *map(str, arguments)]
        done = subprocess.run(command, env=self.environment | address, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and "succeeded" in done.stdout, done.stdout + done.stderr
        return done.stdout


def processes_below(pid, title):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if title in " ".join(child.cmdline()[:1]):
                found.append(child)
    return found
