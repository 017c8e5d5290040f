import sys

import pytest
from cluster_jobs import Job


@pytest.fixture
def start(tmp_path):
    """Starts a `Job`, which does not outlive the test."""
    if sys.platform != "linux":
        pytest.skip("Processes are inspected through /proc.")
    jobs = []

    def start(*words, cwd=tmp_path, **options):
        jobs.append(Job(words, cwd, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
