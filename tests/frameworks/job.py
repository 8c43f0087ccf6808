"""Runs a script of jobs/ under `shmwarden run`, and applies a fix from the report to it as a user would."""

import ast
import json
import os
import signal
import subprocess
import time
from pathlib import Path

JOBS = Path(__file__).resolve().parent / "jobs"
# A job takes some seconds, but the first import of a framework also compiles it.
TIMEOUT_SECONDS = 300
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on the loopback address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def shell(command):
    print(f"$ {command}", flush=True)
    subprocess.run(["bash", "-ec", command], check=True, timeout=TIMEOUT_SECONDS)


def enter_scratch():
    scratch = os.environ["SHMWARDEN_TEST_SCRATCH"]
    os.chdir(scratch)
    os.environ.update(ENVIRONMENT, HOME=scratch, TMPDIR=scratch, HF_HOME=scratch)


class Job:
    def __init__(self, script, *arguments, max_files=None):
        self.tree = ast.parse((JOBS / script).read_text())
        self.arguments = arguments
        self.limits = ["prlimit", f"--nofile={max_files}"] if max_files else []
        self.report = None

    def start(self, *wrapper):
        Path("train.py").write_text(ast.unparse(self.tree))
        command = [*self.limits, *wrapper, "python", "train.py", *self.arguments]
        return subprocess.Popen(command, start_new_session=True)

    def run(self, *options):
        """Ends the job when shmwarden reports that it has hung, as a job does that has lost a batch."""
        report = Path("report.json")
        report.unlink(missing_ok=True)
        job = self.start(os.environ["SHMWARDEN_BINARY"], "run", "--place", "shell", "--report", report, *options, "--")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while job.poll() is None and not has_findings(report):
            assert time.monotonic() < deadline, "the job neither ended nor got a diagnosis"
            time.sleep(0.2)
        self.report = json.loads(report.read_text())
        if self.report["state"] == "running":
            os.killpg(job.pid, signal.SIGTERM)
        job.wait(TIMEOUT_SECONDS)

    def fails(self, cause, *options):
        """Returns the fixes, best first."""
        self.run(*options)
        assert self.report["state"] != "succeeded", "the job passes without a fix"
        causes = [finding["cause"] for finding in self.report["findings"]]
        assert causes[:1] == [cause], causes
        return self.report["findings"][0]["fixes"]

    def passes(self, *options):
        self.run(*options)
        assert self.report["state"] == "succeeded", "the job fails with the fix"
        assert not self.report["findings"], self.report["findings"]

    def only(self, matches):
        (node,) = filter(matches, ast.walk(self.tree))
        return node

    def set_arguments(self, snippet):
        """Applies `function(..., name=value)` to each call of that function."""
        wanted = ast.parse(snippet).body[0].value
        names = {keyword.arg for keyword in wanted.keywords}
        calls = [node for node in ast.walk(self.tree) if calls_function(node, ast.unparse(wanted.func))]
        assert calls, f"the job has no call like {snippet}"
        for call in calls:
            call.keywords = [keyword for keyword in call.keywords if keyword.arg not in names] + wanted.keywords

    def add_method(self, class_name, snippet):
        self.only(lambda node: isinstance(node, ast.ClassDef) and node.name == class_name).body += parse(snippet)

    def replace_statement(self, start, snippet):
        self.edit_statement(start, lambda _: parse(snippet))

    def insert_after(self, start, snippet):
        self.edit_statement(start, lambda statement: [statement, *parse(snippet)])

    def edit_statement(self, start, edit):
        statement = self.only(lambda node: isinstance(node, ast.stmt) and ast.unparse(node).startswith(start))
        body = self.only(lambda node: isinstance(getattr(node, "body", None), list) and statement in node.body).body
        at = body.index(statement)
        body[at : at + 1] = edit(statement)


def has_findings(report):
    try:
        return bool(json.loads(report.read_text())["findings"])
    except (FileNotFoundError, json.JSONDecodeError):  # The report is not written yet.
        return False


def parse(snippet):
    return ast.parse(snippet).body


def calls_function(node, name):
    return isinstance(node, ast.Call) and ast.unparse(node.func) == name
