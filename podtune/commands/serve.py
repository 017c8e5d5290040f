"""`podtune serve`: a model behind OpenAI's HTTP API."""

import os
import signal
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Callable, List

from podtune.console import printable, stderr
from podtune.distributed.cluster import Cluster
from podtune.distributed.signals import STOPPING, handling
from podtune.errors import InputError, Interrupted, RunError, missing_extra
from podtune.generation.engine import Engine
from podtune.generation.request import Options, RequestBuilder
from podtune.job import Job
from podtune.place import Place
from podtune.settings import ServeSettings
from podtune.settings.declared import KEY_VARIABLE

_LIBRARIES = ("starlette", "uvicorn", "pydantic", "prometheus_client")


def run(settings: ServeSettings) -> None:
    """Serve until a signal, finish the accepted requests, and raise `Interrupted`."""
    if not all(map(find_spec, _LIBRARIES)):
        raise missing_extra("serve", "serve")
    from podtune.serving.app import App
    from podtune.serving.listening import answering, listen, url_of
    from podtune.serving.scheduler import Scheduler
    from podtune.serving.spelling import Speller

    key = settings.api_key or os.environ.get(KEY_VARIABLE, "").strip()
    # These concern only the first process, and a report of differences must not show the key.
    job = Job.open(replace(settings, host=ServeSettings.host, port=0, api_key=None))
    cluster = job.cluster
    with ExitStack() as stack:
        listener = cluster.on_all(  # A port that is taken is reported before the weights load.
            lambda: listen(settings.host, settings.port, bool(key)) if cluster.is_first else None
        )
        if listener:
            stack.enter_context(listener)
        options = Options(batch_size=settings.batch_size, temperature=1.0, num_beams=1)
        builder = cluster.on_all(lambda: _prepare_builder(job, settings, options))
        engine = stack.enter_context(closing(Engine.load(job, builder, options)))
        scheduler = Scheduler(engine, builder, cluster, settings.max_queue)
        signals: List[int] = []
        stack.enter_context(handling(_handler(signals, scheduler.close), *STOPPING))
        if listener:
            app = App(scheduler, Speller(builder.tokenizer), settings.model, key)
            stack.enter_context(answering(app, listener, on_end=scheduler.close))
            stderr.print(printable(f"{job.describe()}\nServing at {url_of(listener)}/v1"))
        scheduler.run()
        received = [number for each in cluster.gather(signals) for number in each]
    raise Interrupted(received[0]) if received else RunError("The HTTP server has failed.")


def _prepare_builder(job: Job, settings: ServeSettings, options: Options) -> RequestBuilder:
    """Return a builder that works alone, so that any thread may use it."""
    job.source.take_chat_template(settings.chat_template)
    builder = RequestBuilder(replace(job, cluster=Cluster(Place())), options)
    if settings.chat_template:  # Refuse a bad one before the weights load.
        builder.build(["Hello"], replace(options, chat=True))
    # The first grammar indexes the vocabulary, and holds up every thread for as long as it takes.
    for prompt in ([0], [{"role": "user", "content": "Hello"}]):  # Chats have other end tokens.
        with suppress(InputError):
            builder.build([prompt], replace(options, regex="a"))
    return builder


def _handler(signals: List[int], close: Callable[[], None]) -> Callable[[int, object], None]:
    """Return a handler that notes the first signal and closes, and raises at the second."""

    def handle(number: int, frame: object) -> None:
        if signals and number != signal.SIGHUP:  # A terminal that closes can send it twice.
            raise Interrupted(number)
        signals.append(number)
        close()

    return handle
