"""What a service holds of a made-up run, read through its API."""

from tests.support.service import batch_body


def stored_steps(service, run):
    steps, params = [], {"limit": 1000}
    while True:
        answer = service.client.get(f"/api/v1/runs/{run.header.run}/steps", params=params)
        if answer.status_code == 404:
            return []
        page = answer.raise_for_status().json()
        steps += page["steps"]
        if page["next"] is None:
            return steps
        params["cursor"] = page["next"]


def step_numbers(service, run):
    return [step["step"] for step in stored_steps(service, run)]


def run_with_steps(run, steps):
    for _ in range(steps):
        run.step()
    return run


def batch_of(run, lines=None):
    """The body that ships these lines, by default the whole journal."""
    return batch_body(run.header.journal, run.path.read_bytes().splitlines() if lines is None else lines)
