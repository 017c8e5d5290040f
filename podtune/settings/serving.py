"""The settings of `podtune serve`."""

from dataclasses import dataclass, fields
from typing import Optional

from .declared import ModelSettings, _Caching, _Drafting, _group, _Quantizing, _Templated
from .kinds import COUNT, SIZE, Kind
from .resolving import SETTINGS

KEY_VARIABLE = "PODTUNE_API_KEY"

_HOST = Kind(str, "an address or a host's name", "ADDRESS", lambda text: text.split() == [text])
_PORT = Kind(int, "a whole number from 0 to 65535", "N", lambda n: 0 <= n < 2**16)
_KEY = _HOST._replace(description="text without spaces", metavar="KEY")
_server = _group("Server")


@dataclass(frozen=True)
class ServeSettings(ModelSettings, _Drafting, _Caching, _Quantizing, _Templated):
    """The settings of `podtune serve`."""

    host: str = _server("127.0.0.1", _HOST, "Where to listen. 0.0.0.0 is open to the network.")
    port: int = _server(8000, _PORT, "The port to listen on; 0 takes a free one.")
    api_key: Optional[str] = _server(
        None, _KEY, f"The key that clients must send. Default: ${KEY_VARIABLE}, or none."
    )
    batch_size: int = _server(8, SIZE, "Sequences decoded together.")
    max_queue: int = _server(256, COUNT, "Sequences that may wait. Further requests get 429.")


SETTINGS.update({each.name: each for each in fields(ServeSettings) if each.name not in SETTINGS})
