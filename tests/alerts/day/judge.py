"""Compares the alerts that each job got with those that it should get. Arguments: the output files of record.py."""

import json
import re
import sys

HEALTHY = [
    "a store at 95%",
    "a pool of pipes at 95%",
    "a file whose size is set first",
    "one file that is copied",
    "shards",
    "shards that are then removed",
    "shards on a shared mount",
    "arrays that stay mapped, on a shared mount",
    "a sawtooth",
    "a sawtooth on a shared mount",
    "bursts",
]
# Each job that fails, and how many seconds before the failure its alert must arrive.
SICK = {
    "steady": 60,
    "steady, in two minutes": 60,
    "in steps": 60,
    "speeding up": 60,
    "beneath a sawtooth": 60,
    "above a store": 60,
    "after staging": 60,
    "a crash loop on a shared mount": 60,
    "of descriptors": 60,
    "of mappings": 60,
    "in 40 s": -10,
    "shards that overfill a shared mount": 0,
    "a leak by an unknown program": 0,
    "closed files of an unknown program": 0,
}
MAX_WARNED_FRACTION = 1 / 8
# What a template leaves where a label or a query's result is missing.
HOLE = re.compile(r"  | [,.%:]|:,|\(\)|\(pid \)|<no value>|\n|^ | $|error expanding")


def problems_of(job, lead):
    """The failure itself is a second event, with an incident alert of its own."""
    warnings = [alert for alert in job["alerts"] if not alert["alertname"].endswith("Incident")]
    yield from (f"a hole in {alert['description']!r}" for alert in job["alerts"] if HOLE.search(alert["description"]))
    if job["name"] in HEALTHY:
        if job["failed_at"] or any(alert["severity"] == "critical" for alert in job["alerts"]):
            yield "it failed or paged"
    elif lead is None or lead < SICK[job["name"]]:
        yield f"the alert came {lead} s ahead"
    elif len({(alert["alertname"], alert["resource"], alert["startsAt"]) for alert in warnings}) > 1:
        yield f"several alerts: {[(alert['alertname'], alert['resource'], alert['startsAt']) for alert in warnings]}"
    elif not re.search(f"Culprit: .*{job['user']}", warnings[0]["description"]):
        yield f"no culprit in {warnings[0]['description']!r}"
    if job["still_firing"]:
        yield f"{job['still_firing']} did not end"


def lead_of(job):
    times = [alert["time"] for alert in job["alerts"] if not alert["alertname"].endswith("Incident")]
    return round(job["failed_at"] - min(times)) if times and job["failed_at"] else None


def main():
    jobs = []
    for path in sys.argv[1:]:
        with open(path) as file:
            jobs += json.load(file)
    problems = [f"{job['name']}, seed {job['seed']}: {why}" for job in jobs for why in problems_of(job, lead_of(job))]
    healthy = [job for job in jobs if job["name"] in HEALTHY]
    warned = [
        f"{job['name']}, seed {job['seed']}: {job['alerts'][0]['description']}" for job in healthy if job["alerts"]
    ]
    paged = sum(any(alert["severity"] == "critical" for alert in job["alerts"]) for job in healthy)
    print(f"Of {len(healthy)} healthy jobs, {len(warned)} raised an alert and {paged} paged.", *warned, sep="\n")
    if len(warned) > MAX_WARNED_FRACTION * len(healthy):
        problems.append("too many healthy jobs raised an alert")

    print("\n| leak | must be ahead by | was ahead by | late or missed |\n| --- | --- | --- | --- |")
    for name, needed in SICK.items():
        leads = [lead_of(job) for job in jobs if job["name"] == name]
        known = [lead for lead in leads if lead is not None]
        late = len(leads) - sum(lead >= needed for lead in known)
        ahead = f"{min(known)} to {max(known)} s" if known else "no alert"
        print(f"| {name} | {needed} s | {ahead} | {late} of {len(leads)} |")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
