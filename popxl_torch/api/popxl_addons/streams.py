"""Named collections of host streams."""

from typing import Any, Dict, Generic, Iterable, Iterator, Sequence, Tuple, Type, TypeVar, Union

import popxl

Stream = TypeVar("Stream", popxl.HostToDeviceStream, popxl.DeviceToHostStream)
Streams = TypeVar("Streams", bound="_StreamsBase[Any]")
_Spec = Tuple[Sequence[int], popxl.dtype]


class _StreamsBase(Generic[Stream]):
    """Streams reached by attribute, name, position or slice. Iteration yields the streams."""

    _streams: Dict[str, Stream]

    @classmethod
    def from_streams(cls: Type[Streams], streams: Iterable[Any]) -> Streams:
        """Wrap existing streams, each under its `tensor_id`."""
        collection = cls()
        collection._streams = {stream.tensor_id: stream for stream in streams}
        return collection

    @classmethod
    def _of(cls: Type[Streams], streams: Iterable[Any]) -> Streams:
        return streams if isinstance(streams, cls) else cls.from_streams(streams)

    def __getattr__(self, name: str) -> Stream:
        try:
            return self.__dict__["_streams"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no stream {name!r}.") from None

    def __getitem__(self, key: Union[str, int, slice]) -> Any:
        return self._streams[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Stream]:
        return iter(self._streams.values())

    def __len__(self) -> int:
        return len(self._streams)


class InputStreams(_StreamsBase[popxl.HostToDeviceStream]):
    """One host-to-device stream for each `name=(shape, dtype)`."""

    def __init__(self, **specs: _Spec) -> None:
        self._streams = {name: popxl.h2d_stream(*spec, name) for name, spec in specs.items()}


class OutputStreams(_StreamsBase[popxl.DeviceToHostStream]):
    """One device-to-host stream for each `name=(shape, dtype)`."""

    def __init__(self, **specs: _Spec) -> None:
        self._streams = {name: popxl.d2h_stream(*spec, name) for name, spec in specs.items()}
