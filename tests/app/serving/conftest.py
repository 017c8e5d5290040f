import pytest
import tiny_models


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Starts a `Server`, which does not outlive these tests."""
    from running_servers import Server

    servers = []

    def start(*flags, waits=True, **options):
        servers.append(Server(tmp_path_factory.mktemp("server") / "log", *flags, **options))
        return servers[-1].wait_for_start() if waits else servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def reference():
    return tiny_models.build("llama", max_position_embeddings=512)


@pytest.fixture(scope="session")
def folder(reference, tmp_path_factory):
    return tiny_models.save(reference, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(start, folder):
    return start("--model", folder, "--tp", 2, "--max_queue", 16, key="sesame")
