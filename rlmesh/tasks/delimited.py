"""CSV and TSV as spreadsheets save them. Every cell stays the text that it is."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rlmesh.contracts import Row, fold
from rlmesh.errors import ConfigError
from rlmesh.report.progress import warn
from rlmesh.tasks.limits import MAX_CHARACTERS, TOO_LARGE

_DELIMITERS = ",;\t|"
_HEAD_RECORDS = 50  # in which the header is looked for


def read_delimited(file: Path, text: str, wanted: Sequence[str]) -> Iterator[tuple[Row, int]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    delimiter, header_line, is_padded = _find_header(file, text, wanted)
    records = (r for r in _records(file, text, delimiter, is_padded) if r[0] >= header_line)
    header = next(records, (0, []))[1]
    names = [cell.strip() for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ConfigError(f"{file}, line {header_line}: two columns are named {repeated[0]!r}")
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)

    for number, cells in records:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            hint = f"; put quotes around a cell that holds {delimiter!r}" * (len(cells) > width)
            raise ConfigError(
                f"{file}, line {number}: {len(cells)} cells, but the header on line {header_line} "
                f"has {width}{hint}"
            )
        if sum(map(len, cells)) > MAX_CHARACTERS:
            raise ConfigError(f"{file}, line {number}: {TOO_LARGE}")
        if delimiter == "\t" and any("\n" in cell and cell.count("\t") >= width for cell in cells):
            warn(f"{file}, line {number}: a quoted cell holds what look like further rows")
        if cells != header:  # as where files were joined
            row = dict(zip(names, cells, strict=False))
            row.pop("", None)
            yield row, number


def _records(
    file: Path, text: str, delimiter: str, is_padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line on which it starts."""
    source = io.StringIO(text, newline=None)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "field limit" in str(error) else f"a quote is misplaced ({error})"
        raise ConfigError(f"{file}, line {number}: {cause}") from None


def _is_title(cells: list[str]) -> bool:
    """One empty cell does not make it so: pandas leaves its index unnamed."""
    num_empty = cells.count("")
    return num_empty > 1 or (num_empty == 1 and len(cells) == 2)


def _find_header(file: Path, text: str, wanted: Sequence[str]) -> tuple[str, int, bool]:
    """The delimiter, the header's line, and whether a space follows each delimiter.

    The header is the record that names the most of the `wanted` columns. Where none names any, it
    is the first that is as wide as most, and is no title.
    """
    head, candidates = text[: 1 << 20], []
    for delimiter in "\t,;|" if file.suffix.lower() == ".tsv" else _DELIMITERS:
        records: list[tuple[int, list[str]]] = []
        with suppress(ConfigError):
            records += islice(_records(file, head, delimiter, True), _HEAD_RECORDS)
        usual = Counter(len(cells) for _, cells in records).most_common(1)
        full: list[int] = []  # lines that could be a header
        for number, cells in records:
            found = len({*map(fold, cells)}.intersection(map(fold, wanted)))
            # The first of them, if this line could just as well be one of its rows.
            rival = full[0] if full and full[0] + len(full) == number else None
            if len(cells) == usual[0][0] and not _is_title(cells):
                full.append(number)
            if found or number in full:
                candidates.append(((found, len(cells), -number), delimiter, rival))
    if not candidates:
        return ",", 1, False
    (found, width, number), delimiter, rival = max(candidates, key=lambda candidate: candidate[0])
    number = -number
    if rival and found == 1 < width:
        raise ConfigError(
            f"{file}: is the header line {rival}, or line {number}, which names a wanted column? "
            "Correct the column's name, or put a blank line below a title"
        )
    line = next(islice(io.StringIO(head, newline=None), number - 1, None)).rstrip("\n")
    first, *others = line.split(delimiter)
    # As in "a, b, c". Spaces on both sides of a name are strays, and say nothing of the cells.
    is_padded = all(cell.startswith(" ") and cell == cell.rstrip() for cell in others)
    return delimiter, number, bool(others) and is_padded and first == first.strip()
