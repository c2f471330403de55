"""A real Prometheus and Alertmanager on the shipped configuration, with other addresses and shorter intervals."""

import contextlib
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.support.programs import free_port, require_program, wait_for

ROOT = Path(__file__).parents[2]
DASHBOARDS = ROOT / "dashboards"


def promtool(*arguments, **options):
    return _checked(require_program("promtool", "prometheus"), *arguments, **options)


def amtool(*arguments):
    return _checked(require_program("amtool", "prometheus-alertmanager"), *arguments)


def _checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def prometheus_config(folder, service, token, alertmanager=None, scraped_twice=False):
    config = yaml.safe_load((DASHBOARDS / "prometheus" / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DASHBOARDS / "prometheus" / name) for name in config["rule_files"]]
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [alertmanager] if alertmanager else []
    [job] = config["scrape_configs"]
    job["static_configs"] = [
        {"targets": [service.removeprefix("http://")], "labels": {"instance": replica}}
        for replica in ("ab" if scraped_twice else "a")
    ]
    job["authorization"]["credentials_file"] = str(folder / "token")
    (folder / "token").write_text(token)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


@contextlib.contextmanager
def prometheus(folder, service, token, alertmanager=None, scraped_twice=False):
    """Gives a function from PromQL to its result."""
    program = require_program("prometheus", "prometheus")
    config = prometheus_config(folder, service, token, alertmanager, scraped_twice)
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'tsdb'}"]
    # An alert that fires before Prometheus has discovered Alertmanager would otherwise wait a minute.
    with _serving(program, *flags, "--rules.alert.resend-delay=10s") as address:

        def query(expression, **options):
            answer = httpx.post(f"http://{address}/api/v1/query", data={"query": expression, **options}, timeout=60)
            assert answer.status_code == 200, f"{expression}: {answer.text}"
            return answer.json()["data"]["result"]

        yield query


@contextlib.contextmanager
def alertmanager(folder, webhooks):
    """`webhooks` has a URL for each shipped receiver. Gives the address."""
    program = require_program("prometheus-alertmanager", "prometheus-alertmanager")
    config = yaml.safe_load((DASHBOARDS / "alertmanager" / "alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": webhooks[receiver["name"]]}]
    (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={folder / 'alertmanager.yml'}", f"--storage.path={folder / 'alerts'}"]
    with _serving(program, *flags, "--cluster.listen-address=") as address:
        yield address


@contextlib.contextmanager
def _serving(*command):
    address = f"127.0.0.1:{free_port()}"

    def ready():
        assert process.poll() is None, f"{command[0]} has exited"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/-/ready").is_success
        return False

    with subprocess.Popen([*command, f"--web.listen-address={address}", "--log.level=warn"]) as process:
        try:
            wait_for(ready)
            yield address
        finally:
            process.kill()
