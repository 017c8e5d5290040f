"""Check the JSON bodies of OpenAI's two requests, and turn them into orders."""

import secrets
import sys
from typing import Any, Dict, List, Literal, Optional, Type, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json
from typing_extensions import Annotated

from podtune.data.messages import role_of
from podtune.errors import InputError
from podtune.serving.orders import Order

MOST_SEQUENCES = 128
_MOST_ALTERNATIVES = 20
_MOST_TOKENS = 2**31 - 1  # The context cuts it.
#: Fields that ask for something that is missing here. Other unknown fields are ignored.
_UNSUPPORTED = ("tools", "functions", "suffix", "audio", "web_search_options")
#: Fields that `Options` has under the same name.
_SHARED = {
    *("temperature", "top_p", "top_k", "stop", "regex", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Id = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
# Every stop string is looked for after every token, in the thread that all requests share.
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class FieldError(InputError):
    """Bad input, in the field of the body that `param` names."""

    def __init__(self, param: str, fault: str) -> None:
        super().__init__(f"{param}: {fault}")
        self.param = param


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in given.items() if value is not None}


class _StreamOptions(_Object):
    include_usage: bool = False


class _Schema(_Object):
    content: Dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Optional[_Schema] = None

    def as_schema(self) -> Optional[Dict[str, Any]]:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise FieldError("response_format.json_schema", "Field required.")
        return self.json_schema.content


class Body(_Object):
    """The fields that both requests have."""

    n: int = Field(1, ge=1, le=MOST_SEQUENCES)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: List[_Stop] = Field([], max_length=16)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Dict[_Id, _Bias] = Field({}, max_length=1024)
    response_format: _ResponseFormat = _ResponseFormat()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # OpenAI lacks these.
    top_k: int = Field(0, ge=0, le=_MOST_TOKENS)
    min_tokens: Optional[int] = Field(None, ge=0, le=_MOST_TOKENS)
    repetition_penalty: Optional[float] = Field(None, gt=0)
    regex: Optional[str] = None
    choices: Optional[List[str]] = Field(None, min_length=1, max_length=4096)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def order(self) -> Order:
        raise NotImplementedError

    def _options(self, max_tokens: int, alternatives: int) -> Dict[str, Any]:
        if (self.min_tokens or 0) > max_tokens:
            raise FieldError("min_tokens", f"Input should be at most max_tokens, {max_tokens}.")
        options = {
            **self.model_dump(include=_SHARED),
            "max_new_tokens": max_tokens,
            "min_new_tokens": self.min_tokens,
            "num_beams": 1,
            "num_return_sequences": self.n,
            "seed": self.seed % 2**32,
            "top_logprobs": alternatives,
            "choices": self.choices,
            "json_schema": self.response_format.as_schema(),
            "top_p": max(self.top_p, sys.float_info.min),
        }
        return {name: value for name, value in options.items() if value is not None}


class CompletionBody(Body):
    prompt: List[Any]
    max_tokens: int = Field(16, ge=0, le=_MOST_TOKENS)
    logprobs: Optional[int] = Field(None, ge=0, le=_MOST_ALTERNATIVES)
    echo: bool = False
    best_of: int = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> List[Any]:
        prompts = [prompt] if isinstance(prompt, str) or _is_ids(prompt) else prompt
        is_list = prompts and isinstance(prompts, list)
        if not (is_list and all(isinstance(each, str) or _is_ids(each) for each in prompts)):
            raise ValueError("Input should be a text, a list of token ids, or a list of either")
        return prompts

    def order(self) -> Order:
        if self.best_of not in (1, self.n):
            raise FieldError("best_of", "This is not supported. Ask for n answers, and choose.")
        if len(self.prompt) * self.n > MOST_SEQUENCES:
            raise FieldError("prompt", f"The prompts times n should be at most {MOST_SEQUENCES}.")
        if not (self.max_tokens or self.echo):
            raise FieldError("max_tokens", "Input should be at least 1, unless echo is true.")
        options = self._options(max(self.max_tokens, 1), self.logprobs or 0)
        return Order(self.prompt, options, self.echo and self.logprobs is not None)


class ChatBody(Body):
    messages: List[Dict[str, Any]] = Field(min_length=1, max_length=4096)
    # The cache sets aside room for this many, so a whole context would leave few slots usable.
    max_tokens: int = Field(2048, ge=1, le=_MOST_TOKENS)
    max_completion_tokens: Optional[int] = Field(None, ge=1, le=_MOST_TOKENS)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_ALTERNATIVES)

    def order(self) -> Order:
        if role_of(str(self.messages[-1].get("role"))) == "assistant":  # It would be dropped.
            raise FieldError("messages", "The last message should be the user's.")
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "This needs logprobs to be true.")
        options = self._options(self.max_completion_tokens or self.max_tokens, self.top_logprobs)
        return Order([self.messages], options)


_Body = TypeVar("_Body", bound=Body)


def parse(kind: Type[_Body], data: bytes) -> _Body:
    try:
        given = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise InputError("The body must be a JSON object.")
    for name in filter(given.get, _UNSUPPORTED):
        raise FieldError(name, "This is not supported. Leave it out.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        fault = first.get("ctx", {}).get("error", first["msg"])
        raise FieldError(".".join(map(str, first["loc"])), f"{fault}.") from None


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}
