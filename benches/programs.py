"""The programs that the benchmark starts. Whatever is left running ends with the sandbox."""

import gzip
import http.client
import json
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

PROBES = ("procfs", "bpf")


def scratch(name: str) -> Path:
    """A path in the sandbox's scratch folder. Fails outside a sandbox."""
    return Path(os.environ["SHMWARDEN_TEST_SCRATCH"]) / name


def enlarge_shm() -> None:
    if not scratch("").is_dir():
        raise RuntimeError("this must run in a sandbox")
    subprocess.run(["mount", "-o", "remount,size=8g,nr_inodes=8m", "/dev/shm"], check=True)


class PipedProcess:
    """A child process with a pipe for its input and one for its output."""

    def __init__(self, *command: str) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read_line(self) -> str:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.process.args!r} ended early")
        return line.strip()

    def send(self, line: object = "") -> None:
        print(line, file=self.process.stdin, flush=True)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Node(PipedProcess):
    """The reference node, scaled by `times` * SHMWARDEN_SCALE. A second Node adds its load to the first."""

    def __init__(self, times: int = 1) -> None:
        enlarge_shm()
        super().__init__("node", str(times * int(os.environ.get("SHMWARDEN_SCALE", "1"))))
        self.read_line()

    def make_busy(self) -> None:
        self.send()


@dataclass
class Cost:
    cpu_seconds: float
    peak_bytes: int


def cost_of(*command: str) -> Cost:
    """Runs a command, and leaves its output in the scratch file `output`."""
    with scratch("output").open("w") as output, scratch("errors").open("w") as errors:
        # Use GNU time, because a direct child's peak memory would include this interpreter's.
        timed = ["time", "--format=%M", f"--output={scratch('peak')}", *command]
        _, status, usage = os.wait4(subprocess.Popen(timed, stdout=output, stderr=errors).pid, 0)
    if status:
        raise RuntimeError(f"{command} failed: {scratch('errors').read_text()}")
    return Cost(usage.ru_utime + usage.ru_stime, int(scratch("peak").read_text()) * 1024)


class Exporter:
    """A server of metrics, scraped as Prometheus does it: over one connection, with gzip."""

    def __init__(self, port: int, *command: str, ready: str = "/metrics", **environment: str) -> None:
        log = scratch(f"{port}.log")
        arguments = [*command, f"--web.listen-address=127.0.0.1:{port}"]
        with log.open("w") as errors:
            self.process = subprocess.Popen(arguments, stdout=errors, stderr=errors, env=os.environ | environment)
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        while not self.answers(ready):
            if self.process.poll() is not None:
                raise RuntimeError(f"{arguments} ended: {log.read_text()}")
            time.sleep(0.1)

    def answers(self, path: str) -> bool:
        try:
            self.get(path)
        except OSError:
            self.connection.close()
            return False
        return True

    def get(self, path: str) -> bytes:
        for tries_left in (1, 0):
            try:
                self.connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
                response = self.connection.getresponse()
                break
            except ConnectionError:
                # A server may close a connection that has been idle.
                self.connection.close()
                if not tries_left:
                    raise
        body = response.read()
        if response.status != 200:
            raise OSError(f"{path} gave status {response.status}")
        return body

    def scrape(self) -> "Scrape":
        start = time.monotonic()
        body = self.get("/metrics")
        return Scrape(time.monotonic() - start, gzip.decompress(body).decode())

    def cpu_seconds(self) -> float:
        # The clock id of another process's CPU time, as clock_getcpuclockid(3) computes it.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    def peak_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def end(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        self.process.wait()


@dataclass
class Scrape:
    seconds: float
    text: str

    def values(self, name: str, label: str) -> list[float]:
        series = re.findall(rf"^shmwarden_{name}{{(.*)}} (\S+)$", self.text, re.MULTILINE)
        return [float(value) for labels, value in series if label in labels]


class Agent(Exporter):
    """`shmwarden serve` with its defaults."""

    def __init__(self, probe: str, *flags: str, nice: int = 0) -> None:
        self.folders = {name: str(scratch(f"{probe}-{name}")) for name in ("STATE_DIRECTORY", "RUNTIME_DIRECTORY")}
        command = ("nice", f"-n{nice}", "shmwarden", "serve", "--probe", probe, *flags)
        super().__init__(10746 + PROBES.index(probe), *command, ready="/-/ready", **self.folders)

    def incident_pids(self) -> set[int]:
        output = subprocess.check_output(["shmwarden", "incidents", "--json"], env=os.environ | self.folders)
        return {incident["pid"] for incident in json.loads(output)["incidents"]}


def process_exporter() -> Exporter:
    config = scratch("process-exporter.yml")
    config.write_text("process_names:\n  - name: '{{.Comm}}'\n    cmdline: ['.+']\n")
    return Exporter(9256, "prometheus-process-exporter", f"--config.path={config}")


def node_exporter() -> Exporter:
    return Exporter(9100, "prometheus-node-exporter")
