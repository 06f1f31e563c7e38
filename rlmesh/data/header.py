"""The header of a table that may have a title above it, and the rows below that header."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlmesh.data.limits import MAX_CHARACTERS, TOO_LARGE, check_column_names
from rlmesh.errors import ConfigError
from rlmesh.types import Row, normalize_name

logger = logging.getLogger(__name__)


HEAD_RECORDS = 50  # in which the header is looked for
_TOTALS = ("total", "totals", "grand_total", "sum")


@dataclass(slots=True)
class Record:
    """The cells of a line that is not blank. A quoted cell can carry it over several lines."""

    line: int
    last_line: int
    cells: list[str]


class Candidate(NamedTuple):
    """A record that could be the header. Of two candidates, the greater is the likelier."""

    num_wanted: int  # how many of the wanted columns it names
    spans_table: bool
    heads_all: bool  # it comes first, has several columns, and every record fits them
    table_width: int
    earliness: int  # its line, negated
    record: Record


def num_named(cells: list[str]) -> int:
    """Count a header's columns, up to the last that has a name."""
    return max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=0)


def fits(cells: list[str], width: int) -> bool:
    """Say whether the cells fill `width` columns, with nothing but blanks beyond them."""
    return len(cells) == width or (len(cells) > width and not any(map(str.strip, cells[width:])))


def header_candidates(head: list[Record], wanted: Sequence[str]) -> list[Candidate]:
    """List the records that name a wanted column, or span the table and are no title."""
    if not head:
        return []
    table_width, num_usual = Counter(len(record.cells) for record in head).most_common(1)[0]
    candidates = []
    for record in head:
        num_wanted = len(set(map(normalize_name, record.cells)) & set(map(normalize_name, wanted)))
        width = num_named(record.cells)
        num_fitting = sum(fits(other.cells, width) for other in head)
        if num_fitting >= num_usual and width > 1:
            spans_table = not _is_title(record.cells[:width])
        else:
            spans_table = len(record.cells) == table_width and not _is_title(record.cells)
        heads_all = record is head[0] and width > 1 and num_fitting == len(head)
        if num_wanted or spans_table:
            candidates.append(
                Candidate(num_wanted, spans_table, heads_all, table_width, -record.line, record)
            )
    return candidates


def _is_title(cells: list[str]) -> bool:
    """One empty cell does not make a title, since pandas leaves its index unnamed."""
    return cells.count("") > 1 or cells[1:] == [""]


def check_header(file: Path, header: Candidate, head: list[Record], wanted: Sequence[str]) -> None:
    """Refuse a header that could be a row under an earlier one, and report what it skips."""
    record = header.record
    place = head.index(record)
    above = head[:place]
    if not above or [cell[:4] for cell in above[-1].cells[:1]] == ["sep="]:
        return

    rivals = [
        rival
        for rival in header_candidates(head, wanted)
        if rival.spans_table and rival.record.line < record.line
    ]
    gap_above = record.line - above[-1].last_line
    gap_below = head[place + 1].line - record.last_line if head[place + 1 :] else 1
    continues_table = bool(rivals) and rivals[-1].record == above[-1] and gap_above <= gap_below
    is_below_title = len(above) == 1 and header.table_width == 1
    is_doubtful = header.num_wanted == 1 or any(rival.num_wanted for rival in rivals)
    if continues_table and is_doubtful and not is_below_title:
        raise ConfigError(
            f"{file}: is the header line {rivals[0].record.line}, or line {record.line}, which "
            "names a wanted column? Correct the column's name, or put a blank line below a title"
        )
    logger.warning(
        f"{file}: line {record.line} is read as the header, and what stands above it is skipped"
    )


def rows_below(file: Path, header: Record, records: Iterable[Record]) -> Iterator[tuple[Row, int]]:
    """Yield each record after the header as a row of texts, with the line on which it starts."""
    names = [cell.strip() for cell in header.cells]
    check_column_names(filter(None, names), f"{file}, line {header.line}")
    width = num_named(names)
    # The byte-order mark of a file that was appended proves that this line is its header.
    appended_header = ["\ufeff" + header.cells[0], *header.cells[1:]]

    has_warned = False
    line = header.line
    cells = header.cells
    for record in records:
        line = record.line
        cells = record.cells
        if line <= header.line or cells == appended_header:
            continue
        if len(cells) != width and not fits(cells, width):
            hint = "; put quotes around a cell that holds the separator" * (len(cells) > width)
            raise ConfigError(
                f"{file}, line {line}: {len(cells)} cells, but the header on line {header.line} "
                f"has {width}{hint}"
            )
        if len("".join(cells)) > MAX_CHARACTERS:
            raise ConfigError(f"{file}, line {line}: {TOO_LARGE}")
        if cells == header.cells and not has_warned:
            logger.warning(
                f"{file}, line {line}: this row equals the header, and is kept as a row. "
                "If it comes from joining files, remove it, or give the files as a list"
            )
            has_warned = True
        row = dict(zip(names, cells))  # noqa: B905, as blank cells may follow the named ones
        row.pop("", None)
        yield row, line

    if line > header.line and normalize_name(cells[0]).rstrip(":") in _TOTALS:
        logger.warning(
            f"{file}, line {line}: this looks like a row of totals, and is kept as a row"
        )
