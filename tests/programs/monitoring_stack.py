"""Starts Prometheus and Alertmanager with the example configs, and records the alerts that they deliver."""

import json
import re
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

AGENT = "http://127.0.0.1:10746"
PROMETHEUS = "http://127.0.0.1:9090"


def fetch(url):
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


def eventually(what, check, seconds=300):
    deadline = time.time() + seconds
    while time.time() < deadline:
        try:
            if result := check():
                return result
        except OSError:
            pass
        time.sleep(1)
    raise TimeoutError(f"timed out waiting until {what}")


def query(expression):
    return json.loads(fetch(f"{PROMETHEUS}/api/v1/query?query={urllib.parse.quote(expression)}"))["data"]["result"]


class MonitoringStack:
    def __init__(self, config):
        self.alerts = []
        self.forecasts = []
        alerts = self.alerts

        class Receiver(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                for alert in message["alerts"]:
                    if alert["status"] == "firing":
                        times = {"time": time.time(), "startsAt": alert["startsAt"]}
                        alerts.append({**times, **alert["labels"], **alert["annotations"]})
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        receiver = ThreadingHTTPServer(("127.0.0.1", 5001), Receiver)
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        prometheus = [f"--config.file={config}/prometheus.yml", "--storage.tsdb.path=tsdb"]
        alertmanager = [f"--config.file={config}/alertmanager.yml", "--storage.path=am", "--cluster.listen-address="]
        self.servers = [
            subprocess.Popen([program, *options, f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"])
            for program, options, port in [
                ("prometheus", prometheus, 9090),
                ("prometheus-alertmanager", alertmanager, 9093),
            ]
        ]

    def wait_until_ready(self):
        eventually("the agent is ready", lambda: fetch(f"{AGENT}/-/ready"))
        eventually("Alertmanager is ready", lambda: fetch("http://127.0.0.1:9093/-/ready"))
        eventually("Prometheus is ready", lambda: fetch(f"{PROMETHEUS}/-/ready"))

    def record_forecasts(self):
        """Scrapes the agent directly, and records its forecasts."""
        for line in fetch(f"{AGENT}/metrics").splitlines():
            if line.startswith("shmwarden_limit_exhaustion_seconds{"):
                labels = dict(re.findall(r'(\w+)="([^"]*)"', line))
                self.forecasts.append({"time": time.time(), "seconds": float(line.split()[-1]), **labels})

    def report(self, **more):
        fired = [series["metric"] for series in query('max_over_time(ALERTS{alertstate="firing"}[1h])')]
        for server in self.servers:
            server.kill()
        print(json.dumps({"alerts": self.alerts, "fired": fired, "forecasts": self.forecasts, **more}), flush=True)
