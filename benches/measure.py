"""The parts of the benchmark. `measure.py PART` runs one, and prints each figure as a line of JSON.

A figure's subject is a probe or "peer". The peer is the baseline: another tool, or a run without the agent.
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from programs import (
    PROBES,
    Agent,
    Cost,
    Exporter,
    Node,
    PipedProcess,
    cost_of,
    enlarge_shm,
    node_exporter,
    process_exporter,
    scratch,
)
from rescue import speeds

SEGMENTS = 19_200 * int(os.environ.get("SHMWARDEN_SCALE", "1"))
SCRAPE_INTERVAL = 15
# The agent reads a process more often in its first minute, and here every process is new.
WARM_UP = 60
# Enough scrapes to cover two of the agent's slowest cycles, in which it reads every holder once.
STEADY_SCRAPES = 11
LOADER_WINDOW, LOADER_TURNS = 0.15, 360


def report(measure: str, subject: str, value: float) -> None:
    print(json.dumps([measure, subject, value]), flush=True)


def agents() -> dict[str, Agent]:
    return {probe: Agent(probe) for probe in PROBES}


def every(seconds: float, times: int) -> Iterator[int]:
    """Yields after each interval, however long the caller's work takes."""
    start = time.monotonic()
    for count in range(times):
        time.sleep(max(0, start + (count + 1) * seconds - time.monotonic()))
        yield count


def cold_ls(probe: str, runs: int, segments: int = SEGMENTS) -> Cost:
    costs = [cost_of("shmwarden", "ls", "--json", "--probe", probe) for _ in range(runs)]
    holders = [len(segment["holders"]) for segment in json.loads(scratch("output").read_text())["segments"]]
    # A third of the segments are a job's, which its 16 workers hold too.
    if sorted(holders) != [1] * (segments * 2 // 3) + [17] * (segments // 3):
        raise RuntimeError(f"{probe} did not find every segment and holder")
    return Cost(statistics.median(cost.cpu_seconds for cost in costs), max(cost.peak_bytes for cost in costs))


def cold() -> None:
    """The CPU time of one listing. The programs alternate, so a change in the machine's speed affects each equally."""
    Node()
    seconds: dict[str, list[float]] = {subject: [] for subject in ("peer", *PROBES)}
    for _ in range(5):
        seconds["peer"].append(cost_of("lsof", "-nP", "/dev/shm").cpu_seconds)
        for probe in PROBES:
            seconds[probe].append(cold_ls(probe, runs=3).cpu_seconds)
    for subject, taken in seconds.items():
        report("cold", subject, statistics.median(taken))


def watch_cost(measure: str, exporters: Mapping[str, Exporter], scrapes: int) -> None:
    """Reports each exporter's share of a core, and its memory, which is sampled each second."""
    began = {name: (time.monotonic(), exporter.cpu_seconds()) for name, exporter in exporters.items()}
    resident: dict[str, list[int]] = {name: [] for name in exporters}
    for second in every(1, scrapes * SCRAPE_INTERVAL):
        for name, exporter in exporters.items():
            if second % SCRAPE_INTERVAL == SCRAPE_INTERVAL // 2:
                exporter.scrape()
            resident[name].append(exporter.resident_bytes())
    for name, exporter in exporters.items():
        start, cpu = began[name]
        report(f"{measure}_cpu", name, (exporter.cpu_seconds() - cpu) / (time.monotonic() - start))
        report(f"{measure}_memory", name, statistics.median(resident[name]))
        report(f"{measure}_peak", name, exporter.peak_bytes())


def watch_scrapes(watchers: Mapping[str, Agent], seconds: int) -> None:
    """Scrapes often enough to overlap every inventory, and to see the data at its oldest."""
    exporters = {**watchers, "peer": node_exporter()}
    times: dict[str, list[float]] = {name: [] for name in exporters}
    ages: dict[tuple[str, str], list[float]] = {
        (data, name): [] for data in ("holders", "listing") for name in watchers
    }
    for _ in every(0.13, int(seconds / 0.13)):
        for name, exporter in exporters.items():
            scrape = exporter.scrape()
            times[name].append(scrape.seconds)
            for data in ("holders", "listing"):
                ages.get((data, name), []).extend(scrape.values("data_age_seconds", f'data="{data}"'))
    for name, taken in times.items():
        report("scrape_median", name, statistics.median(taken))
        report("scrape_slowest", name, max(taken))
    for name, agent in watchers.items():
        report("series", name, sum(not line.startswith("#") for line in agent.scrape().text.splitlines()))
    for (data, name), seen in ages.items():
        report(f"{data}_age", name, max(seen))


def race(watchers: Mapping[str, Agent]) -> dict[str, float]:
    """The seconds that each agent takes to show that a process is past half of its descriptor and mapping limits."""
    racer = PipedProcess("subject", "race")
    halfway = int(racer.read_line()) / 1e9
    delays: dict[str, float] = {}
    for _ in every(0.05, 600):
        for name in watchers.keys() - delays.keys():
            scrape = watchers[name].scrape()
            ratios = [scrape.values("limit_usage_ratio", f'resource="{kind}"') for kind in ("open_fds", "mappings")]
            if all(max(values, default=0) >= 0.5 for values in ratios):
                delays[name] = time.monotonic() - halfway
        if delays.keys() == watchers.keys():
            racer.end()
            return delays
    raise RuntimeError(f"only {list(delays)} saw the race")


def steady() -> None:
    Node().make_busy()
    watchers, peer = agents(), process_exporter()
    time.sleep(WARM_UP)
    watch_cost("busy", {**watchers, "peer": peer}, scrapes=STEADY_SCRAPES)
    peer.end()
    watch_scrapes(watchers, seconds=90)
    races = [race(watchers) for _ in range(5)]
    for probe in PROBES:
        report("race", probe, max(delays[probe] for delays in races))


def idle() -> None:
    Node()
    exporters = {**agents(), "peer": process_exporter()}
    time.sleep(WARM_UP)
    watch_cost("idle", exporters, scrapes=STEADY_SCRAPES)


def busy_cores() -> list[PipedProcess]:
    return [PipedProcess("sh", "-c", "while :; do :; done") for _ in range(os.cpu_count() or 1)]


def stall_once(probe: str) -> tuple[float, float, float]:
    """The longest wait, the slowdown, and the time until the agent has counted every segment."""
    agent = None if probe == "peer" else Agent(probe, nice=10)
    # The subject then starts just after an inventory, and has to wait longest for the next.
    time.sleep(1.5)
    subject = PipedProcess("subject", "stall")
    subject.read_line()
    began = time.monotonic()
    while agent and sum(agent.scrape().values("segments", 'kind="unlinked"')) < 50_000:
        time.sleep(0.5)
    counted = time.monotonic() - began
    time.sleep(max(0, 20 - counted))
    subject.process.terminate()
    longest, slowdown = map(float, subject.read_line().split())
    subject.end()
    if agent:
        agent.end()
    return longest / 1e9, slowdown, counted


def stall() -> None:
    """How much each probe slows a process with 50,000 segments. Reports the worst of three runs."""
    enlarge_shm()
    for probe in ("peer", *PROBES):
        worst = map(max, zip(*(stall_once(probe) for _ in range(3)), strict=True))
        for measure, value in zip(("stall", "slowdown", "counted"), worst, strict=True):
            report(measure, probe, value)
    busy_cores()
    for probe in ("peer", *PROBES):
        report("stall_busy", probe, max(stall_once(probe)[0] for _ in range(3)))


def enforcing(probe: str, settings: str = "") -> Agent:
    """Starts an agent that removes orphans. In the sandbox's PID namespace, that needs `assume_full_view`."""
    scratch("enforce.toml").write_text(f"[gc]\nmode = 'enforce'\nassume_full_view = true\n{settings}")
    return Agent(probe, f"--config={scratch('enforce.toml')}", nice=10)


def leave_orphan(folder: str, number: int, size: int = 4096) -> Path:
    orphan = Path(f"{folder}/torch_4000000_1_{number}")
    orphan.touch(0o600)
    orphan.write_bytes(bytes(size))
    return orphan


def collection() -> None:
    """The idle node under pressure, with a new orphan and a killed collector's leftover name each second."""
    Node()
    for probe in PROBES:
        agent = enforcing(probe, "pressure = 0")
        for second in every(1, WARM_UP + 90):
            leave_orphan("/dev/shm", second)
            Path("/dev/shm/.shmwarden-removing.1.x").touch()
            if second == WARM_UP - 1:
                cpu = agent.cpu_seconds()
        report("collection_cpu", probe, (agent.cpu_seconds() - cpu) / 90)
        if sum(agent.scrape().values("gc_removed_total", "torch")) < 60:
            raise RuntimeError(f"{probe} does not keep up")
        agent.end()
        subprocess.run("rm /dev/shm/torch_4000000_*", shell=True, check=True)


def fairness() -> None:
    """The time to free a mount full of orphans on busy cores, before and while another user creates files."""

    def time_to_free(agent: Agent, folder: str) -> float:
        orphans, began = [leave_orphan(folder, number, 1 << 20) for number in range(12)], time.monotonic()
        while any(orphan.exists() for orphan in orphans):
            agent.scrape()
            time.sleep(0.5)
        return time.monotonic() - began

    enlarge_shm()
    volume = f"/run/pods/{'0' * 32}/volumes/kubernetes.io~empty-dir/shm"
    subprocess.run(f"mkdir -p {volume} && mount -t tmpfs -o size=16m shm {volume}", shell=True, check=True)
    busy_cores()
    for beside, folder in (("alone", volume), ("other_mount", volume), ("same_mount", "/dev/shm")):
        if beside == "other_mount":
            stager = PipedProcess("subject", "stage")
            stager.read_line()
        for probe in PROBES:
            agent = enforcing(probe, "pressure = 0\npressure_min_age = '5s'")
            report(f"freed_{beside}", probe, max(time_to_free(agent, folder) for _ in range(3)))
            agent.end()


def scale() -> None:
    def costs(times: int) -> dict[tuple[str, str], float]:
        found: dict[tuple[str, str], float] = {}
        for probe in PROBES:
            cost, agent = cold_ls(probe, runs=3 if times == 1 else 2, segments=SEGMENTS * times), Agent(probe)
            found["scale_time", probe], found["scale_peak", probe] = cost.cpu_seconds, cost.peak_bytes
            found["scale_agent", probe] = max(agent.resident_bytes() for _ in every(0.5, 4))
            agent.end()
        return found

    Node()
    small = costs(1)
    Node(9)
    for (measure, probe), large in costs(10).items():
        report(measure, probe, large / small[measure, probe])


def flood() -> None:
    enlarge_shm()
    PipedProcess("subject", "flood").read_line()
    # The worst case: each pass of the collector has its own inventory, and here the passes never end.
    collecting = "mode = 'enforce'\nmin_age = 0\ninterval = '5s'\nmax_objects_per_pass = 100"
    scratch("eager.toml").write_text(f"[scan]\ncpu_percent = 100\n[gc]\n{collecting}\n")
    for probe in PROBES:
        # Memory peaks when one inventory replaces another. With the default CPU share that would take minutes.
        agent = Agent(probe, f"--config={scratch('eager.toml')}")
        while agent.scrape().values("gc_removed_total", "torch") < [200]:
            time.sleep(1)
        if not any(agent.scrape().values("blind_spots", "unlisted_files")):
            raise RuntimeError(f"{probe} does not say that it left anything out")
        report("flood", probe, agent.peak_bytes())
        agent.end()


def loader() -> None:
    """The change in a DataLoader's throughput that each agent causes, on the busy node.

    The machine's speed drifts by more than an agent costs. So in each turn of a fraction of a second, the loader runs
    once with both agents stopped and once with each running, in random order. An agent keeps to its schedule by the
    clock, so it does all of its work in its third of the time. A third of the difference is then its effect.
    """
    Node().make_busy()
    watchers = agents()
    job = PipedProcess("/usr/bin/python3", str(Path(__file__).with_name("loader.py")))
    job.read_line()
    time.sleep(WARM_UP)
    for agent in watchers.values():
        agent.process.send_signal(signal.SIGSTOP)

    def rate(subject: str) -> float:
        running = [agent.process for name, agent in watchers.items() if name == subject]
        for process in running:
            process.send_signal(signal.SIGCONT)
        job.send(LOADER_WINDOW)
        batches_per_second = float(job.read_line())
        for process in running:
            process.send_signal(signal.SIGSTOP)
        return batches_per_second

    subjects, order = ["peer", *PROBES], random.Random(1)
    cpu, began = {probe: agent.cpu_seconds() for probe, agent in watchers.items()}, time.monotonic()
    turns = [{name: rate(name) for name in order.sample(subjects, len(subjects))} for _ in range(LOADER_TURNS)]
    usual = statistics.mean(turn["peer"] for turn in turns)
    noise = []
    for probe, agent in watchers.items():
        changes = [(turn[probe] - turn["peer"]) / usual / len(subjects) for turn in turns]
        report("loader", probe, statistics.mean(changes))
        # This shows whether the agent did as much work as it does when it is never stopped.
        report("loader_cpu", probe, (agent.cpu_seconds() - cpu[probe]) / (time.monotonic() - began))
        # Two standard errors of the mean.
        noise.append(2 * statistics.stdev(changes) / len(changes) ** 0.5)
    report("loader", "peer", max(noise))


def rescue() -> None:
    for figure in speeds():
        report(*figure)


def hooks() -> None:
    def report_calls(subject: str) -> None:
        for role, calls in (("calls", ("open", "mmap")), ("pages", ("write", "fault"))):
            runs = [map(int, subprocess.check_output(["subject", role]).split()) for _ in range(3)]
            for call, nanoseconds in zip(calls, zip(*runs, strict=True), strict=True):
                report(call, subject, min(nanoseconds) / 1e9)

    # Emulation is slow, and the processes must reach the limit and exit between two readings.
    Path("/proc/sys/vm/max_map_count").write_text("500")
    for probe in PROBES:
        agent = Agent(probe)
        report_calls(probe)
        crashed = set(map(int, subprocess.check_output(["subject", "crash", "100"]).split()))
        time.sleep(12)
        report("hits", probe, len(crashed & agent.incident_pids()))
        agent.end()
    # Measure the baseline last, so that the machine's boot does not slow it.
    report_calls("peer")


if __name__ == "__main__":
    parts = (cold, steady, idle, stall, collection, fairness, scale, flood, loader, rescue, hooks)
    {part.__name__: part for part in parts}[sys.argv[1]]()
