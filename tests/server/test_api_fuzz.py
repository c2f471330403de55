"""Schemathesis makes requests from the service's own OpenAPI document, valid and not."""

import schemathesis
from hypothesis import given
from hypothesis import strategies as st

from tests.support.journals import MadeUpRun
from tests.support.record_strategies import seeded
from tests.support.service import live_service
from tests.support.stored import run_with_steps


def test_no_request_gets_a_5xx(database_url, data_dir):
    run = run_with_steps(MadeUpRun(data_dir), 3)
    run.finding()
    with live_service(database_url) as service:
        service.send(run)
        schema = schemathesis.openapi.from_url(f"{service.url}/openapi.json")
        operations = [result.ok() for result in schema.get_all_operations()]
        operations.sort(key=lambda operation: operation.method.upper() == "DELETE")
        assert {"/api/v1/ingest", "/api/v1/runs"} <= {operation.path for operation in operations}
        for operation in operations:
            cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])

            @seeded(20)
            @given(cases, st.booleans())
            def request(case, of_the_stored_run):
                # A made-up id never gets past the 404.
                if of_the_stored_run and case.path_parameters:
                    case.path_parameters[next(iter(case.path_parameters))] = run.header.run
                case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])

            request()
