"""`--max_examples`: a seeded sample of records, drawn in one pass before they are tokenised."""

import hashlib
import heapq
import json
from typing import Any, Dict, Iterable, Iterator, List, Mapping, NamedTuple, Optional, Tuple

from podtune.data.questions import question_of
from podtune.data.records import Record
from podtune.data.tally import Event, Note, Tally


class Sample(NamedTuple):
    size: int
    seed: int
    by_prompt: bool = False  # It counts prompts, and takes every record of each.

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Optional["Sample"]:
        # Generated answers are scored against all of their references.
        by_prompt = bool(flags.get("metrics") or flags.get("predictions"))
        size = flags["max_examples"]
        return cls(size, flags["seed"], by_prompt) if size else None

    def take(self, records: Iterable[Record], tally: Tally) -> Iterator[Record]:
        """Yield those that draw the highest lots, in order. A larger sample holds a smaller one."""
        lots: List[bytes] = []  # A heap, with the next to be displaced on top.
        kept: Dict[bytes, List[Tuple[int, Record]]] = {}
        number = 0
        for position, record in enumerate(records):
            question = question_of(record) if self.by_prompt else None
            name = json.dumps(question.prompt) if question else number
            lot = hashlib.sha256(f"{self.seed} {name}".encode()).digest()
            number += not record.continues
            if lot not in kept and (len(lots) < self.size or lot > lots[0]):
                if len(lots) == self.size:
                    del kept[heapq.heappop(lots)]
                heapq.heappush(lots, lot)
                kept[lot] = []
            if lot in kept:
                kept[lot].append((position, record))
        chosen = [record for _, record in sorted(each for some in kept.values() for each in some)]
        if left_out := number - sum(not record.continues for record in chosen):
            tally.notes[Event.NOT_SAMPLED] = Note(left_out, chosen[0].place, "")
        yield from chosen
