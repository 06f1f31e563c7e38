"""Rows that `datasets`, pandas or pyarrow holds."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow

from rlmesh.data.limits import check_column_names
from rlmesh.data.saved_messages import without_arrays
from rlmesh.data.stored_rows import BATCH_ROWS
from rlmesh.errors import ConfigError, describe_user_error
from rlmesh.types import Row

# Whoever has one of these objects has imported its library, so the checks import nothing.


def is_dataset(data: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, datasets.Dataset | datasets.IterableDataset)


def is_data_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def is_table(data: Any) -> bool:
    return is_dataset(data) or is_data_frame(data) or isinstance(data, pyarrow.Table)


def is_named_sets(data: Any) -> bool:
    """Tell whether held-out data is a dict of named sets, and not a data set's splits.

    It is the latter if it is a DatasetDict, or a dict of Datasets of which one is "test".
    """
    if not isinstance(data, dict) or not data:
        return False
    is_dataset_dict = type(data).__module__.startswith("datasets.")
    return not (is_dataset_dict or ("test" in data and all(map(is_dataset, data.values()))))


def choose_split(data: Any, name: str, split: str) -> Any:
    """Return a DatasetDict's `split`, and any other data as it is."""
    if not (isinstance(data, dict) and data and all(map(is_dataset, data.values()))):
        return data
    if split not in data:
        raise ConfigError(
            f"{name} has no {split!r} split, only {', '.join(map(repr, map(str, data)))}; "
            "choose a split, and pass that"
        )
    return data[split]


def is_columnar(table: Any) -> bool:
    """Say whether the table's Arrow data is all that there is to its rows."""
    if not is_dataset(table):
        return not is_data_frame(table)
    if not hasattr(table, "format"):  # an IterableDataset
        return False
    return table.format["type"] != "custom" and "arrow.json" not in str(table.features.arrow_schema)


def read_batches(table: Any, name: str) -> Iterator[pyarrow.RecordBatch]:
    """Yield the batches of a table that `is_columnar`."""
    check_column_names(table.column_names, name)
    if not is_dataset(table):
        yield from table.to_batches(BATCH_ROWS)
        return
    for part in _parts(table):
        yield from part.combine_chunks().to_batches()


def read_rows(table: Any, name: str) -> Iterator[Row]:
    """Yield the rows of a table that is not columnar, after any transform."""
    if is_data_frame(table):
        yield from _data_frame_rows(table, name)
        return

    import datasets

    try:
        if isinstance(table, datasets.Dataset) and table.format["type"] == "custom":
            yield from map(dict, table)
        else:
            for part in _parts(table):
                # A Dataset decodes its Json features, and leaves an image as its file.
                yield from datasets.Dataset(part, fingerprint="unused").to_list()
    except Exception as error:
        raise ConfigError(f"reading {name} raised {describe_user_error(error)}") from error


def _parts(dataset: Any) -> Iterator[pyarrow.Table]:
    """Yield the rows in the data set's order, with the columns that its format shows."""
    parts = dataset.with_format("arrow").iter(BATCH_ROWS)
    if not hasattr(dataset, "format") or dataset.format["output_all_columns"]:
        return parts
    shown = [name for name in dataset.column_names if name in dataset.format["columns"]]
    return (part.select(shown) for part in parts)


def _data_frame_rows(frame: Any, name: str) -> Iterator[Row]:
    """Yield its records, with a named index as columns, and None for what pandas calls missing."""
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(levels)
    check_column_names(frame.columns, name)
    for start in range(0, len(frame), 20 * BATCH_ROWS):
        part = frame.iloc[start : start + 20 * BATCH_ROWS].astype(object)
        yield from map(without_arrays, part.where(part.notna(), None).to_dict("records"))
