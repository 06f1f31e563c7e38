"""Excel workbooks, whose cells become text as those of a CSV file are."""

import io
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from pathlib import Path
from typing import Any

from rlmesh.data.header import HEAD_RECORDS, Record, check_header, header_candidates, rows_below
from rlmesh.errors import ConfigError
from rlmesh.types import Row, normalize_name


def read_workbook(
    file: Path, content: bytes, wanted: Sequence[str], split: str
) -> Iterator[tuple[Row, int]]:
    """Read the sheet that is named as `split`, or else the one that has the `wanted` columns."""
    sheets = _read_sheets(file, content)
    headers = {
        title: max(candidates)
        for title, records in sheets.items()
        if (candidates := header_candidates(records[:HEAD_RECORDS], wanted))
    }
    if not headers:
        return iter(())
    most_wanted = max(header.num_wanted for header in headers.values())
    titles = [title for title in headers if normalize_name(title) == split]
    titles = titles or [title for title in headers if headers[title].num_wanted == most_wanted]
    if len(titles) > 1:
        raise ConfigError(
            f"{file}: any of the sheets {', '.join(map(repr, titles))} could hold the rows; "
            f"name one of them {split!r}"
        )
    if len(headers) > 1 and {normalize_name(titles[0]), split} == {"train", "test"}:
        raise ConfigError(f"{file} has a sheet {titles[0]!r}, but none named {split!r}")

    records = sheets[titles[0]]
    header = headers[titles[0]]
    check_header(file, header, records[:HEAD_RECORDS], wanted)
    return rows_below(file, header.record, records)


def _read_sheets(file: Path, content: bytes) -> dict[str, list[Record]]:
    """Return the records of each visible sheet, by its title."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts that go unread
            values = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(content), read_only=True)
            return {
                sheet.title: _read_sheet(file, sheet, formulas[sheet.title])
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
            }
    except ConfigError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise ConfigError(
            f"{file} is no whole .xlsx workbook ({error}), but a zip archive or a "
            "spreadsheet; save it as CSV, JSON Lines or Parquet"
        ) from None


def _read_sheet(file: Path, values: Any, formulas: Any) -> list[Record]:
    from openpyxl.utils.escape import unescape

    # Some programs state a sheet's size wrongly, and rows beyond it would be lost.
    values.reset_dimensions()
    formulas.reset_dimensions()
    records = []
    for line, (cells, sources) in enumerate(zip(values.rows, formulas.rows, strict=True), start=1):
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise ConfigError(
                    f"{file}: the formula in {values.title}!{source.coordinate} has no saved "
                    "result; open the workbook in a spreadsheet program, and save it"
                )
        texts = [unescape(_as_text(cell.value)).replace("\r\n", "\n") for cell in cells]
        if any(map(str.strip, texts)):
            records.append(Record(line, line, texts))

    width = max((len(record.cells) for record in records), default=0)
    for record in records:
        record.cells.extend([""] * (width - len(record.cells)))
    return records


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's own precision, in which 0.1 + 0.2 is 0.3
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value)
