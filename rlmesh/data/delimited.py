"""CSV and TSV as spreadsheets save them. Every cell stays the text that it is."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rlmesh.data.header import (
    HEAD_RECORDS,
    Record,
    check_header,
    fits,
    header_candidates,
    num_named,
    rows_below,
)
from rlmesh.data.limits import MAX_CHARACTERS, TOO_LARGE
from rlmesh.errors import ConfigError
from rlmesh.types import Row

logger = logging.getLogger(__name__)


_HEAD_CHARACTERS = 1 << 20
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')


def read_delimited(
    file: Path, text: str, wanted: Sequence[str], is_tsv: bool
) -> Iterator[tuple[Row, int]]:
    """Yield each row with the line on which it starts. `wanted` columns help to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    start = text[:_HEAD_CHARACTERS]
    found = _find_header(file, start, wanted, "\t,;|" if is_tsv else ",;\t|")
    if found is None:
        return iter(())
    delimiter, header_line = found

    line = next(islice(io.StringIO(start, newline=None), header_line - 1, None)).rstrip("\n")
    has_bare_header = delimiter == "\t" and '"' not in line
    quotes_are_text = has_bare_header and _quotes_are_text(file, text, header_line)
    records = _records(
        file,
        text,
        delimiter=delimiter,
        skipinitialspace=_is_padded(line, delimiter),
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
    )
    if delimiter == "\t" and not quotes_are_text and '"' in text:
        records = _warn_of_swallowed_rows(file, records)
    header = next(record for record in records if record.line >= header_line)
    return rows_below(file, header, records)


def _records(file: Path, text: str, **dialect: Any) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text, newline=None), strict=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Record(line, reader.line_num, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "field limit" in str(error) else f"a quote is misplaced ({error})"
        raise ConfigError(f"{file}, line {line}: {cause}") from None


def _find_header(
    file: Path, text: str, wanted: Sequence[str], delimiters: str
) -> tuple[str, int] | None:
    """Return the delimiter and the header's line. The first of `delimiters` is the usual one."""
    heads: dict[str, list[Record]] = {delimiter: [] for delimiter in delimiters}
    for delimiter, head in heads.items():
        with suppress(ConfigError):  # a misplaced quote is reported when the rows are read
            records = _records(file, text, delimiter=delimiter, skipinitialspace=True)
            head.extend(islice(records, HEAD_RECORDS))
    candidates = [
        (candidate, delimiter)
        for delimiter, head in heads.items()
        for candidate in header_candidates(head, wanted)
        if delimiter == delimiters[0] or len(candidate.record.cells) > 1
    ]
    if not candidates:
        return (delimiters[0], 1) if text.partition("\n")[0].strip(delimiters + " \r") else None
    header, delimiter = max(candidates, key=lambda pair: pair[0])

    # Under a header of one word, a `;` or `|` in most rows is part of their text.
    is_one_column = all(len(record.cells) == 1 for record in heads[delimiters[0]])
    if not header.num_wanted and is_one_column and re.match(r"[\w-]+(\r\n?|\n)\S", text):
        return delimiters[0], 1
    check_header(file, header, heads[delimiter], wanted)
    return delimiter, header.record.line


def _is_padded(header: str, delimiter: str) -> bool:
    """Say whether a space follows each delimiter, as in "a, b, c".

    Spaces on both sides of a name are strays, and say nothing of the cells.
    """
    first, *others = header.split(delimiter)
    is_padded = all(cell.startswith(" ") and cell == cell.rstrip() for cell in others)
    return bool(others) and is_padded and first == first.strip()


def _quotes_are_text(file: Path, text: str, header_line: int) -> bool:
    """Tell a TSV file that only joins its cells with tabs from one that quotes them as CSV does.

    Programs quote a cell for a tab, a line break or a quote, and Excel also for a comma.
    """
    if '"' not in text:
        return False
    lines = _records(file, text, delimiter="\t", quoting=csv.QUOTE_NONE)
    header = next(record.cells for record in lines if record.line >= header_line)
    width = num_named(header)
    has_doubled_quote = False
    doubtful_line = None
    is_as_excel_quotes = True  # every cell with a comma or a quote is quoted, and no other
    is_malformed = False
    for record in lines:
        if not fits(record.cells, width):
            return False
        for cell in record.cells:
            if not cell.startswith('"'):
                if "," in cell or '"' in cell:
                    is_as_excel_quotes = False
            elif not (quoted := _QUOTED_CELL.fullmatch(cell)):
                if len(record.cells) > len(header):  # the quotes enclose a tab
                    return False
                is_malformed = True
            elif '"' in quoted[1] or not quoted[1]:
                has_doubled_quote = True
            else:
                doubtful_line = doubtful_line or record.line
                is_as_excel_quotes = is_as_excel_quotes and "," in cell

    if is_malformed:  # in a single column, it may be a quoted cell of several lines
        return width > 1 or not _is_well_quoted(file, text)
    if has_doubled_quote or doubtful_line is None:
        return False
    reading = "removed" if is_as_excel_quotes else "kept as text"
    logger.warning(
        f"{file}, line {doubtful_line}: the quotes around this cell and those like it are "
        f"{reading}. If that is wrong, save the file as CSV or JSON Lines"
    )
    return not is_as_excel_quotes


def _is_well_quoted(file: Path, text: str) -> bool:
    try:
        return all(len(record.cells) == 1 for record in _records(file, text, delimiter="\t"))
    except ConfigError:
        return False


def _warn_of_swallowed_rows(file: Path, records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        is_several_lines = record.last_line > record.line
        if is_several_lines and any(cell.count("\t") >= len(record.cells) for cell in record.cells):
            logger.warning(
                f"{file}, line {record.line}: a quoted cell holds what look like further rows"
            )
        yield record
