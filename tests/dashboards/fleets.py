"""Runs the fleets under a real Prometheus with the shipped rules, and then a command that queries that Prometheus.

Usage, in a sandbox: fleets.py FOLDER BINARY COMMAND...

FOLDER keeps Prometheus's data. If it has the data of an earlier run, no fleet is run.
"""

import contextlib
import http.server
import json
import os
import pathlib
import subprocess
import sys
import threading
import time
import urllib.request

import node
import pods

HERE = pathlib.Path(__file__).resolve().parent
# Each fleet is one scrape job.
FLEETS = {"healthy": ["gpu-01", "gpu-02"], "sick": ["gpu-11", "gpu-12", "gpu-13", "gpu-14"]}
DOWN = "gpu-14"
MADE_UP_PORT = 9400


class MadeUpSeries(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write((pods.dcgm() if self.path == "/dcgm" else pods.agent()).encode())

    def log_message(self, *_):
        pass


def port(name):
    return 10700 + int(name.removeprefix("gpu-"))


def scrape_job(name, ports, **settings):
    targets = [{"targets": [f"127.0.0.1:{port}"], "labels": {"instance": host}} for host, port in ports.items()]
    return {"job_name": name, "scrape_interval": "15s", "honor_labels": True, "static_configs": targets, **settings}


def prometheus_config():
    # These series describe the sandbox and the machine around it, not the fleet.
    dropped = [
        {"source_labels": ["__name__", "reason"], "regex": "shmwarden_blind_spots;(pid_namespace|cgroups)"},
        {"source_labels": ["resource"], "regex": "node_memory|system_fds"},
    ]
    relabel = [{"action": "drop", **series} for series in dropped]
    jobs = [
        scrape_job(f"shmwarden-{fleet}", {name: port(name) for name in names}, metric_relabel_configs=relabel)
        for fleet, names in FLEETS.items()
    ]
    jobs.append(scrape_job("shmwarden-pods", {"10.128.100.117:10746": MADE_UP_PORT}))
    jobs.append(scrape_job("dcgm", {"dcgm": MADE_UP_PORT}, metrics_path="/dcgm"))
    rules = [str(HERE / f"../../config/{name}.yml") for name in ["alerts", "recording"]]
    return {"rule_files": rules, "scrape_configs": jobs}


@contextlib.contextmanager
def prometheus(folder, config):
    (folder / "prometheus.yml").write_text(json.dumps(config))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:9090"]
    with subprocess.Popen(["prometheus", "--log.level=error", *options], cwd=folder) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen("http://127.0.0.1:9090/-/ready"):
                    break
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def name_the_users(folder):
    named = [f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in node.USERS.items() if not name.isdigit()]
    (folder / "passwd").write_text("root:x:0:0::/root:/bin/sh\n" + "".join(named))
    subprocess.run(["mount", "--bind", folder / "passwd", "/etc/passwd"], check=True)


def start_node(folder, binary, name):
    """The nodes share only the sandbox's network. Without a cgroup namespace, each job is named after our own cgroup."""
    unshare = ["unshare", "--mount", "--pid", "--ipc", "--cgroup", "--fork", "--mount-proc", "--kill-child"]
    command = ["sh", HERE / "../support/sandbox.sh", sys.executable, HERE / "node.py", binary, name, str(port(name))]
    with open(folder / f"{name}.log", "w") as log:
        return subprocess.Popen([*unshare, *command], stdout=log, stderr=log)


def run_fleets(folder, binary):
    """Returns the time range of the run, in seconds."""
    name_the_users(folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", MADE_UP_PORT), MadeUpSeries)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with prometheus(folder, prometheus_config()):
        start = int(time.time())
        nodes = [start_node(folder, binary, name) for names in FLEETS.values() for name in names if name != DOWN]
        print(f"Running the jobs for {node.SECONDS} s.", file=sys.stderr)
        while (end := int(time.time())) < start + node.SECONDS:
            assert all(process.poll() is None for process in nodes), f"an agent has stopped: see the logs in {folder}"
            time.sleep(1)
        for process in nodes:
            process.kill()
    return {"from": start, "to": end}


def main(folder, binary, *command):
    folder = pathlib.Path(folder)
    time_range = folder / "range.json"
    if not time_range.exists():
        time_range.write_text(json.dumps(run_fleets(folder, binary)))
    with prometheus(folder, {}):
        return subprocess.call(command, env=os.environ | {"TIME_RANGE": time_range.read_text()})


sys.exit(main(*sys.argv[1:]))
