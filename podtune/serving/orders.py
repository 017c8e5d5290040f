"""`Order`: what a client asks of the model, in a form that every process can be sent."""

from typing import Any, Dict, List, NamedTuple

from podtune.generation.request import Options, Request, RequestBuilder


class Order(NamedTuple):
    prompts: List[Any]  # Each is a text, a list of ids, or the messages of a chat.
    options: Dict[str, Any]  # The keywords of `Options`, with a seed.
    scores_prompts: bool = False

    @property
    def size(self) -> int:
        """The number of sequences."""
        return len(self.prompts) * self.options.get("num_return_sequences", 1)

    @property
    def has_grammar(self) -> bool:
        return bool(self.options.keys() & {"json_schema", "regex", "choices"})

    def build(self, builder: RequestBuilder) -> List[Request]:
        """Tokenise the prompts and compile any grammar, or raise InputError."""
        # The keys of a JSON object are text.
        biases = {int(token): bias for token, bias in self.options["logit_bias"].items()}
        options = Options(**{**self.options, "logit_bias": biases})
        # Only for prompt 0 does it warn of flags that greedy decoding ignores, which clients send.
        requests = builder.build(self.prompts, options, first_number=int(not options.temperature))
        first = 1 if self.scores_prompts else None
        return [request._replace(reuses_cache=True, scores_from=first) for request in requests]
