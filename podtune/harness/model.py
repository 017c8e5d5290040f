"""The plug-in through which lm-eval asks a model. It tokenises as lm-eval's `HFLM` does."""

from contextlib import contextmanager
from typing import Any, Iterator, List, Optional, Sequence, Tuple

from lm_eval.api.instance import Instance  # type: ignore[import-untyped]
from lm_eval.api.model import TemplateLM  # type: ignore[import-untyped]
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # type: ignore[import-untyped]

from podtune.harness.answers import generate_answers
from podtune.harness.likelihoods import score_continuations
from podtune.job import Job
from podtune.settings import EvaluateSettings


class HarnessModel(TemplateLM):
    """lm-eval sends all requests of a kind at once. Each such call loads a program, and frees it.

    Every process of a job runs all of lm-eval, which takes each for the only one.
    """

    def __init__(self, job: Job, settings: EvaluateSettings) -> None:
        super().__init__()
        self._job, self._settings, self._context = job, settings, job.max_context
        self.tokenizer: Any = job.source.tokenizer
        self.backend = "seq2seq" if job.config.encoder else "causal"
        self.is_running = False  # It stays true after an error.
        self._prefix = str(self.tokenizer.decode([self.prefix_token_id]))

    @property
    def eot_token_id(self) -> int:
        return self._job.source.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    def tok_encode(
        self, string: str, add_special_tokens: Optional[bool] = None, **_: Any
    ) -> List[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(
        self, requests: Sequence[Tuple[Any, List[int], List[int]]], **_: Any
    ) -> List[Tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], rest) for _, context, rest in requests]
        with self._running():
            return score_continuations(self._job, self._settings, pairs)

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> List[float]:
        windows: List[Any] = [
            (number, *make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self._context, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, *_), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows)):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> List[str]:
        is_source = True if self._job.config.encoder else None
        encoded = (self.tok_encode(each.args[0], add_special_tokens=is_source) for each in requests)
        prompts = [ids or [self.prefix_token_id] for ids in encoded]
        options = [each.args[1] for each in requests]
        with self._running():
            return generate_answers(self._job, self._settings, prompts, options)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.is_running = True
        yield
        self.is_running = False
