#!/usr/bin/python3
"""Measures Prometheus's CPU time for the fleet dashboard and the rules, over 500 simulated nodes of 40 workloads.

Run it by hand from the repository's root. It takes a few minutes, and runs no agent.
"""

import contextlib
import http.server
import json
import pathlib
import socket
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.parse
import urllib.request

NODES, WORKLOADS, HISTORY_SECONDS = 500, 40, 3 * 3600
# Of each node's workloads: those that have left orphans, and those with a large mount, one for each GPU.
LEAKERS, LARGE_MOUNTS = 4, 8
# The minimum interval of the fleet's graphs.
GRAPH_STEP = "1m"
RESOURCES = ["shm_bytes", "open_fds", "mappings", "cgroup_memory", "shm_inodes", "node_memory", "system_fds"]
LARGE_MOUNT_METRICS = ["mount_size_bytes", "limit_peak_usage_ratio"]
VERDICTS = ["in_use", "waiting", "orphan", "unmanaged"]


def node_metrics() -> bytes:
    """The series that the rules read. Two workloads are over half of a limit, and one of the two leaks."""
    lines = ['gc_freed_bytes_total{producer="torch"} 5', 'incidents_total{cause="shm_full"} 0']
    lines += ['blind_spots{reason="cgroups"} 0', 'orphan_bytes{mount="0",producer="torch"} 4096']
    lines += ["agent_cpu_seconds_total 5", 'uncollected_bytes{mount="0",user="ada",producer="python-shm"} 4096']
    lines += ['gc_would_free_bytes_total{user="ada",producer="torch"} 4096', 'gc_used_again_total{producer="torch"} 0']
    for number in range(WORKLOADS):
        workload = f'workload="team/pod-{number}",workload_kind="pod",namespace="team",pod="pod-{number}",user="ada"'
        lines += [f'segment_bytes{{mount="{number}",producer="torch",verdict="{name}"}} 4096' for name in VERDICTS]
        size = 16 << 30 if number < LARGE_MOUNTS else 64 << 20
        lines += [f'mount_info{{mount="{number}",{workload}}} 1', f'mount_size_bytes{{mount="{number}"}} {size}']
        if number < LEAKERS:
            lines.append(f'leaked_bytes_total{{user="ada",workload="team/pod-{number}",producer="torch"}} 4096')
        # The last two resources belong to the node, not to a workload.
        for resource in RESOURCES[:5]:
            mount = f'mount="{number}",' if resource.startswith("shm_") else ""
            limit = f'resource="{resource}",{mount}{workload}'
            at_risk = number < 2 and resource == "shm_bytes"
            lines += [f"limit_{kind}_ratio{{{limit}}} {0.6 if at_risk else 0.1}" for kind in ["usage", "peak_usage"]]
            if at_risk:
                lines.append(f'limit_culprit_info{{{limit},pid="7",command="python"}} 1')
            if at_risk and number == 0:
                lines += [f"limit_exhaustion_seconds{{{limit}}} 90000", f"limit_leaking{{{limit}}} 1"]
    return "".join(f"shmwarden_{line}\n" for line in lines).encode()


class Node(http.server.BaseHTTPRequestHandler):
    body = node_metrics()

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(self.body)

    def log_message(self, *_: object) -> None:
        pass


def backfill(folder: pathlib.Path) -> None:
    """Writes the history of the recorded series that the graphs and the tables of a time range read."""
    series = [
        ("instance_resource:shmwarden_limit_peak_usage_ratio:max", f',resource="{name}"', 15) for name in RESOURCES
    ]
    series += [("instance_verdict:shmwarden_segment_bytes:sum", f',verdict="{name}"', 30) for name in VERDICTS]
    series += [("instance_producer:shmwarden_orphan_bytes:sum", ',producer="torch"', 30)]
    series += [("instance:shmwarden_gc_freed_bytes:rate5m", "", 30), ("instance:shmwarden_gc_used_again:sum", "", 30)]
    for number in range(LARGE_MOUNTS):
        mount = f',mount="{number}",workload="team/pod-{number}",user="ada"'
        series += [(f"large_mount:shmwarden_{name}:max", mount, 60) for name in LARGE_MOUNT_METRICS]
    for number in range(LEAKERS):
        owner = f',user="ada",workload="team/pod-{number}",producer="torch"'
        series.append(("owner:shmwarden_leaked_bytes:delta", owner, 600))
    now = int(time.time())
    with open(folder / "history", "w") as file:
        # promtool needs the series of one metric together.
        for name, labels, interval in sorted(series):
            for node in range(NODES):
                head = f'{name}{{job="shmwarden",instance="gpu-{node}"{labels}}}'
                file.writelines(f"{head} {at % 97 / 97} {at}\n" for at in range(now - HISTORY_SECONDS, now, interval))
        file.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--quiet", "history", "data"]
    subprocess.run(command, cwd=folder, check=True)


@contextlib.contextmanager
def prometheus(folder: pathlib.Path, config: dict):
    """Yields the address of its API, and a function that gives its CPU time."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    (folder / "prometheus.yml").write_text(json.dumps(config))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", "--log.level=error", *options], cwd=folder) as process:

        def cpu_seconds() -> float:
            threads = pathlib.Path(f"/proc/{process.pid}/task").glob("*/schedstat")
            return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/-/ready"):
                    break
                time.sleep(1)
            yield f"http://{address}/api/v1", cpu_seconds
        finally:
            process.terminate()


def query(api: str, expr: str, at: float, instant: bool = True) -> list:
    parameters = {"query": expr, "time": at, "start": at - HISTORY_SECONDS, "end": at, "step": GRAPH_STEP}
    url = f"{api}/{'query' if instant else 'query_range'}?{urllib.parse.urlencode(parameters)}"
    return json.load(urllib.request.urlopen(url))["data"]["result"]


def scrape_fleet(folder: pathlib.Path) -> float:
    """Prints what scraping and the recording rules cost, and returns a time at which every node had been recorded."""
    node = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Node)
    threading.Thread(target=node.serve_forever, daemon=True).start()
    targets = [{"targets": [f"127.0.0.1:{node.server_port}"], "labels": {"instance": f"gpu-{n}"}} for n in range(NODES)]
    config = {
        "rule_files": [str(pathlib.Path("config/recording.yml").resolve())],
        "scrape_configs": [{"job_name": "shmwarden", "scrape_interval": "15s", "static_configs": targets}],
    }
    with prometheus(folder, config) as (api, cpu_seconds):
        while not query(api, f"count(instance:shmwarden_blind_spots:sum) == {NODES}", time.time()):
            time.sleep(5)
        before = cpu_seconds()
        time.sleep(60)
        share, now = (cpu_seconds() - before) / 60, time.time()
        series = query(api, "sum(scrape_samples_scraped)", now)[0]["value"][1]
        print(f"{share:.0%} of a core to scrape {series} series and run the recording rules")
    return now


def alert_groups() -> list:
    """The alert rules, as parsed by a Prometheus that has no data."""
    config = {"rule_files": [str(pathlib.Path("config/alerts.yml").resolve())]}
    with tempfile.TemporaryDirectory() as empty, prometheus(pathlib.Path(empty), config) as (api, _):
        return json.load(urllib.request.urlopen(f"{api}/rules"))["data"]["groups"]


def time_queries(folder: pathlib.Path, at: float) -> None:
    """Prints the CPU time of the dashboard and the alerts. Prometheus scrapes nothing, so only queries use CPU."""
    groups = alert_groups()
    with prometheus(folder, {}) as (api, cpu_seconds):

        def cost(title: str, expr: str, instant: bool = True) -> float:
            costs = []
            for _ in range(3):
                before = cpu_seconds()
                rows = query(api, expr, at, instant)
                costs.append(cpu_seconds() - before)
            print(f"{statistics.median(costs):6.3f} s {len(rows):5} series  {title}")
            return statistics.median(costs)

        total = 0.0
        for panel in json.loads(pathlib.Path("dashboards/fleet.json").read_text())["panels"]:
            for target in panel.get("targets", []):
                expr = target["expr"].replace("$job", "shmwarden").replace("$instance", ".+")
                expr = expr.replace("$__range", f"{HISTORY_SECONDS}s")
                total += cost(f"{panel['title']} ({target['refId']})", expr, target.get("instant", False))
        print(f"{total:6.3f} s of CPU for the whole dashboard")
        # Running the rules would understate this: a group that overruns its interval skips evaluations.
        share = sum(
            cost(rule["name"], rule["query"]) / group["interval"] for group in groups for rule in group["rules"]
        )
        print(f"{share:.0%} of a core for the alert rules")


with tempfile.TemporaryDirectory() as name:
    backfill(pathlib.Path(name))
    time_queries(pathlib.Path(name), scrape_fleet(pathlib.Path(name)))
