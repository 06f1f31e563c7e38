"""Rows from folders, several files, `datasets` and pandas."""

import bz2
import gzip
import json
import lzma
import tempfile
from datetime import date
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import psutil
import pyarrow
import pytest
from pyarrow import feather, parquet

from rlmesh import ConfigError, Task
from rlmesh.config.record import as_json
from rlmesh.data.table import open_table
from rlmesh.run.identity import _legacy_digest

ROWS = [{"prompt": f"q{n}", "answer": n} for n in range(6)]
HELD_OUT = [{"prompt": "held out", "answer": -1}]
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]


def rows_of(data, split="train"):
    table = open_table(data, "data", split=split)
    rows = list(table.rows)
    assert repr([table.rows[n] for n in range(len(table.rows))]) == repr(rows)
    return rows


def save(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize(
    "layout",
    ["data/{split}-0000{n}-of-00003.parquet", "{split}/{n}.parquet", "{split}_{n}.jsonl"],
)
def test_a_folder_of_shards_gives_each_split_its_rows_in_order(tmp_path, layout):
    folder = tmp_path / "my train set (v2)"
    for n in (2, 0, 1):
        save(folder / layout.format(split="train", n=n), ROWS[2 * n : 2 * n + 2])
    (folder / "README.md").write_text("# Rows")
    with pytest.raises(ConfigError, match="has no 'test' split, only 'train'"):
        rows_of(folder, "test")
    save(folder / layout.format(split="test", n=0), HELD_OUT)
    assert rows_of(folder) == ROWS
    assert rows_of(folder, "test") == HELD_OUT


def test_a_folders_card_says_which_files_are_which(tmp_path):
    save(tmp_path / "a.jsonl", ROWS)
    save(tmp_path / "b.jsonl", HELD_OUT)
    with pytest.raises(ConfigError, match="its files are not numbered shards"):
        rows_of(tmp_path)
    files = "[{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]"
    card = f"---\nconfigs: [{{config_name: default, data_files: {files}}}]\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert rows_of(tmp_path) == ROWS
    assert rows_of(tmp_path, "test") == HELD_OUT


def test_subsets_are_not_merged_and_missing_shards_are_reported(tmp_path, capsys):
    save(tmp_path / "easy/train-00000-of-00002.parquet", ROWS)
    save(tmp_path / "hard/train-00000-of-00001.parquet", HELD_OUT)
    with pytest.raises(ConfigError, match="has train files in 'easy', 'hard'; name one"):
        rows_of(tmp_path)
    assert rows_of(tmp_path / "easy") == ROWS
    assert "only 1 of the 2 shards" in capsys.readouterr().err


def test_a_pattern_and_a_list_join_files_and_each_row_knows_its_own(tmp_path):
    first = save(tmp_path / "a/0.parquet", ROWS[:2])
    second = save(tmp_path / "b/1.jsonl", ROWS[2:])
    other = save(tmp_path / "b/2.parquet", [{"answer": "text"}])
    assert rows_of(f"{tmp_path}/**/[01].*") == ROWS
    assert rows_of([str(second), first]) == ROWS[2:] + ROWS[:2]
    assert rows_of(tmp_path / "*/*.parquet") == [*ROWS[:2], {"answer": "text"}]

    table = open_table([first, second], "data")
    assert table.place(1) == f"row 1 of {first}"
    assert table.place(2) == f"row 0 of {second} (line 1)"
    assert [table.folder_of(1), table.folder_of(2)] == [first.parent, second.parent]
    with pytest.raises(ConfigError, match=f"row 0 of {other} has no such column"):
        list(open_table([first, other], "data").column("prompt", "task.prompt"))
    with pytest.raises(ConfigError, match=r"data\[1\]: cannot read .*csv: No such file"):
        rows_of([first, tmp_path / "*.csv"])
    with pytest.raises(ConfigError, match="prompts go in dicts"):
        rows_of(["What is 2 + 2?" * 50])


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_whole(tmp_path, suffix, compress):
    halves = [save(tmp_path / "half", rows).read_bytes() for rows in (ROWS[:3], ROWS[3:])]
    file = tmp_path / f"train.jsonl.{suffix}"
    file.write_bytes(b"".join(map(compress, halves)))
    assert rows_of(file) == rows_of(tmp_path) == ROWS
    file.write_bytes(compress(halves[0])[:-9])
    with pytest.raises(ConfigError, match="not a whole compressed file"):
        rows_of(file)


def test_saved_data_sets_and_dicts_of_them_give_their_split(tmp_path):
    train = datasets.Dataset.from_list(ROWS)
    both = datasets.DatasetDict(train=train, test=datasets.Dataset.from_list(HELD_OUT))
    both.save_to_disk(tmp_path / "both")
    train.save_to_disk(tmp_path / "one", num_shards=2)
    feather.write_feather(train.data.table, tmp_path / "a.feather")
    for data in (both, tmp_path / "both", tmp_path / "both/train", tmp_path / "one"):
        assert rows_of(data) == ROWS
    assert rows_of(tmp_path / "one/*.arrow") == rows_of(tmp_path / "a.feather") == ROWS
    assert rows_of(both, "test") == rows_of(tmp_path / "both", "test") == HELD_OUT
    with pytest.raises(ConfigError, match="has no 'test' split, only 'train'"):
        rows_of(datasets.DatasetDict(train=train), "test")


def test_a_data_set_gives_the_rows_that_its_owner_sees():
    plain = datasets.Dataset.from_list(ROWS)
    loud = plain.with_transform(lambda batch: {"prompt": [p.upper() for p in batch["prompt"]]})
    assert rows_of(loud)[0] == {"prompt": "Q0"}
    for data in (
        loud.shuffle(0).select([3, 1]),
        plain.shuffle(0),
        plain.select([4, 4, 0]),
        plain.select(range(2, 5)),
        plain.filter(lambda row: row["answer"] % 2),
        plain.with_format(columns=["prompt"]),
        plain.to_iterable_dataset().map(lambda row: {"twice": 2 * row["answer"]}).take(4),
    ):
        assert rows_of(data) == list(data)
    assert repr(rows_of(plain.with_format("numpy"))) == repr(ROWS)


def test_a_transform_that_fails_or_gives_what_cannot_be_stored_is_refused():
    plain = datasets.Dataset.from_list(ROWS)
    with pytest.raises(ConfigError, match="reading data raised KeyError: 'question'"):
        rows_of(plain.with_transform(lambda batch: batch["question"]))
    with pytest.raises(ConfigError, match="row 0 of data cannot be kept on disk"):
        rows_of(plain.with_transform(lambda batch: {"check": [lambda: 0]}))


def test_an_image_feature_stays_a_file_unless_a_transform_opens_it():
    data = datasets.Dataset.from_dict({"image": [PIL.Image.new("RGB", (4, 2), "red")]})
    assert rows_of(data)[0]["image"]["bytes"].startswith(b"\x89PNG")
    turned = data.with_transform(lambda b: {"image": [b["image"][0].rotate(90, expand=True)]})
    assert open_table(turned, "data")[0]["image"].size == (2, 4)


def test_a_data_frame_and_its_records_give_messages_as_lists():
    rows = [
        {"prompt": MESSAGES, "tests": [1, 2], "note": "a"},
        {"prompt": MESSAGES, "tests": [], "note": None},
    ]
    table = pyarrow.Table.from_pylist(rows)
    frame = table.to_pandas()
    assert repr(rows_of(frame)) == repr(rows_of(table)) == repr(rows)
    records = frame.to_dict("records")
    assert repr(rows_of(records)[0]["prompt"]) == repr(MESSAGES)
    assert rows_of(records)[0]["tests"] is records[0]["tests"]
    assert isinstance(records[0]["prompt"], np.ndarray)

    mixed = pd.DataFrame({"id": [7, 8], "answer": [1, "two"]}).set_index("id")
    assert repr(rows_of(mixed)) == repr([{"id": 7, "answer": 1}, {"id": 8, "answer": "two"}])


def test_what_is_no_table_of_named_columns_is_refused():
    twice = pyarrow.table([["a"], ["b"]], ["prompt", "prompt"])
    for data in (twice, twice.to_pandas()):
        with pytest.raises(ConfigError, match="data: two columns are named 'prompt'"):
            rows_of(data)
    for data in (pd.Series(["a"]), {"prompt": ["a"]}, None):
        with pytest.raises(ConfigError, match="data must be a file, a folder"):
            rows_of(data)


def test_columnar_rows_take_no_memory_and_leave_no_file(tmp_path, monkeypatch):
    file = save(tmp_path / "a.parquet", [{"prompt": f"{n}" + "a" * 2000} for n in range(50_000)])
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    table = open_table(file, "data")
    assert sum(1 for _ in table.rows) == 50_000
    assert table[49_999]["prompt"].startswith("49999a")
    maps = [m for m in psutil.Process().memory_maps() if m.path.startswith(tempfile.tempdir)]
    assert sum(m.size for m in maps) > 100e6
    assert sum(m.rss for m in maps) < 5e6
    assert not list((tmp_path / "temporary").iterdir())


def test_a_config_records_files_by_name_and_rows_by_number(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    for given, recorded in (
        (["a.csv", tmp_path], ["a.csv", str(tmp_path)]),
        (ROWS, "6 rows"),
        (pd.DataFrame(ROWS), "6 rows"),
        (datasets.DatasetDict(train=data), {"train": "6 rows"}),
        (data.to_iterable_dataset(), "IterableDataset"),
    ):
        assert as_json(Task(given, len))["data"] == recorded


def format_1_sources(folder):
    mixed = [{"b": 1, "a": "x"}, {"a": 2.0, "c": [1, "y", None]}, {"a": {"k": 10**30}}] * 400
    typed = [
        {"z": n, "day": date(2024, 1, 1), "price": Decimal("1.50"), "raw": b"\0", "in": MESSAGES}
        for n in range(1200)
    ]
    data = datasets.Dataset.from_list(typed)
    features = datasets.Features({"answer": datasets.Json()})
    (folder / "a.json").write_text(json.dumps({"data": mixed}))
    (folder / "a.csv").write_text('Title\n\n;Prompt ;answer\n0;"é;\r\nb";007\n', "cp1252")
    (folder / "a.tsv").write_text('prompt\tanswer\n"a ""b"""\t"1,5"\nc "d"\t\n', "utf-16")
    return {
        "list": mixed,
        "records": pyarrow.Table.from_pylist(typed).to_pandas().to_dict("records"),
        "jsonl": save(folder / "a.jsonl", mixed),
        "json": folder / "a.json",
        "csv": folder / "a.csv",
        "tsv": folder / "a.tsv",
        "parquet": save(folder / "a.parquet", typed),
        "dataset": data,
        "shuffled": data.shuffle(1).with_format("numpy"),
        "iterable": data.to_iterable_dataset(),
        "json feature": datasets.Dataset.from_list([{"answer": {"a": [1, "b"]}}], features),
    }


def test_rows_have_the_digests_that_format_1_computed(tmp_path):
    digests = {
        name: _legacy_digest(open_table(data, "data", ["answer", "prompt"], prompt="prompt").rows)
        for name, data in format_1_sources(tmp_path).items()
    }
    assert digests == {
        "list": "b76b73d820646629",
        "records": "91c1a73f171265be",
        "jsonl": "b76b73d820646629",
        "json": "b76b73d820646629",
        "csv": "b9410d5d33f2896f",
        "tsv": "88f38648c5a8a233",
        "parquet": "91c1a73f171265be",
        "dataset": "91c1a73f171265be",
        "shuffled": "7cbedbc2cae9f4f2",
        "iterable": "91c1a73f171265be",
        "json feature": "b2eaa23e7b33cacf",
    }
