"""`Exam`: a data set's rows, gathered under their distinct prompts."""

import json
from typing import Any, Dict, Iterator, List, NamedTuple, Optional

from podtune.data.columns import NO_FORMATS, Formats, Row
from podtune.data.files import find_files
from podtune.data.layouts import for_examples
from podtune.data.questions import question_of
from podtune.data.records import DataOptions, Reader, Record
from podtune.data.sampling import Sample
from podtune.data.splits import TESTING
from podtune.data.token_rules import TOKEN_RULE
from podtune.errors import InputError
from podtune.sources import Source


class Entry(NamedTuple):
    prompt: int  # Its index among the distinct ones.
    reference: str
    row: Optional[Row]  # With every column of the input, if those were wanted.


class Exam(NamedTuple):
    prompts: List[Any]  # Texts or lists of messages, in the order of their first rows.
    places: List[str]  # Of those rows.
    entries: List[Entry]  # One for each row.

    @property
    def references(self) -> List[List[str]]:
        found: List[List[str]] = [[] for _ in self.prompts]
        for entry in self.entries:
            found[entry.prompt].append(entry.reference)
        return found


def read_exam(
    source: Source,
    options: DataOptions,
    recorded: Formats = NO_FORMATS,
    rule: int = TOKEN_RULE,
    sample: Optional[Sample] = None,
    *,
    keeps_rows: bool,
) -> Exam:
    """Read the same records as the loss is measured on. That reading reports what is skipped."""
    files = find_files(source, splits=TESTING, rule=rule)
    reader = Reader(for_examples(options.formats, recorded), options, rule, keeps_rows=keeps_rows)
    records: Iterator[Record] = (record for file in files for record in reader.read(file))
    exam = Exam([], [], [])
    indices: Dict[str, int] = {}
    for record in sample.take(records, reader.tally) if sample else records:
        question = question_of(record)
        if question is None:
            raise InputError(
                f"{record.place}: this is plain text, which has no prompt to answer. Give records "
                'with "prompt" and "completion", chats, or --prompt_format and --completion_format.'
            )
        index = indices.setdefault(json.dumps(question.prompt), len(indices))
        if index == len(exam.prompts):
            exam.prompts.append(question.prompt)
            exam.places.append(str(record.place))
        exam.entries.append(Entry(index, question.reference, record.row))
    return exam
