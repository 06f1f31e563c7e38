"""Rows from files as people save them, and from other libraries."""

import json
import resource
import tracemalloc
from pathlib import Path

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from rlmesh import ConfigError, Task
from rlmesh.identity import _digest
from rlmesh.tasks.data import open_table
from rlmesh.tasks.limits import MAX_CHARACTERS
from rlmesh.tasks.split import Split

PAIRS = [
    ("café; or, tea?", "007"),
    ('Say "hi"\nnow', "1e3"),
    (" b", "NA"),
    ("c", "1,000"),
    ("d", ""),
]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
CSV = 'prompt,answer\n"café; or, tea?",007\n"Say ""hi""\nnow",1e3\n b,NA\nc,"1,000"\nd,\n'
SEMICOLONS = 'prompt;answer\n"café; or, tea?";007\n"Say ""hi""\nnow";1e3\n b;NA\nc;1,000\nd;\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {
    "plain.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t or", "; or"),
    "title.csv": f"My prompts, second try\n\n,\n{CSV}",
    "sep.csv": f"sep=;\n{SEMICOLONS}",
    "headers.csv": CSV.replace("prompt,answer", " Prompt , ANSWER"),
    "blank.csv": CSV.replace("\nc,", "\n\n,\n \nc,") + "\n\n",
    "joined.csv": CSV.replace("\nc,", "\nprompt,answer\nc,"),
    "lines.jsonl": JSONL.replace("\n", "\n \n"),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, ensure_ascii=False),
}


def pairs(data):
    table = open_table(data, "task.data", ["prompt", "answer"])
    return [(table[n]["prompt"], table[n]["answer"]) for n in range(len(table.rows))]


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
            assert pairs(tmp_path / name) == PAIRS, (encoding, newline)


def test_parquet_a_dataset_and_a_folder_give_the_same_rows(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "train.parquet")
    for data in (tmp_path / "train.parquet", tmp_path, datasets.Dataset.from_list(ROWS), ROWS):
        assert pairs(data) == PAIRS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a data set"])
def test_rows_are_a_copy_on_disk_that_goes_with_its_table(tmp_path, name):
    rows = [{"prompt": f"{n} é" + "a" * 1000} for n in range(2500)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *(row["prompt"] for row in rows)]))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    data = datasets.Dataset.from_list(rows) if name == "a data set" else tmp_path / name
    open_table(data, "data")  # whatever is imported on the way is not counted
    descriptors = set(Path("/proc/self/fd").iterdir())
    tracemalloc.start()
    try:
        table = open_table(data, "data")
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 100 * len(rows)
    (tmp_path / name).write_text("changed")
    assert list(table.rows) == rows
    assert [table[1234], table[-2]] == [rows[1234], rows[-2]]
    assert _digest(table.rows) == "2807eb23422aae4b"  # as run folders have it
    del table
    assert set(Path("/proc/self/fd").iterdir()) <= descriptors


def test_parquet_row_groups_with_nested_dictionaries_give_their_rows(tmp_path):
    rows = [{"prompt": [{"role": role, "content": "a"}]} for role in ("user", "system", "tool")]
    role = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
    messages = pyarrow.list_(pyarrow.struct({"role": role, "content": pyarrow.string()}))
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema({"prompt": messages}))
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert list(open_table(tmp_path / "a.parquet", "data").rows) == rows


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("prompt", ["b"], "a.parquet: two columns are named 'prompt'"),
        ("day", pyarrow.array([2**60], pyarrow.timestamp("us")), "a.parquet holds a value that"),
    ],
)
def test_a_parquet_column_that_no_row_can_hold_is_refused(tmp_path, name, values, message):
    parquet.write_table(pyarrow.table([["a"], values], ["prompt", name]), tmp_path / "a.parquet")
    with pytest.raises(ConfigError, match=message):
        open_table(tmp_path / "a.parquet", "data")


def test_rows_without_room_on_disk_are_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(ConfigError, match=r"rows of .*a.jsonl in .*too large; set TMPDIR"):
            pairs(tmp_path / "a.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_name_goes_to_datasets_with_its_subset_and_split(monkeypatch):
    asked = []
    loaded = datasets.Dataset.from_list(ROWS)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, split: asked.append((*a, split)) or loaded
    )
    assert pairs("owner/set-1.5") == pairs("owner/set:main@test[:5]") == PAIRS
    assert asked == [("owner/set-1.5", None, "train"), ("owner/set", "main", "test[:5]")]
    with pytest.raises(ConfigError, match=r"cannot read data/rows\.csv"):
        pairs("data/rows.csv")


def test_a_header_is_found_without_any_wanted_column_and_one_object_is_one_row(tmp_path):
    (tmp_path / "a.csv").write_text("Title,,\n,question,answer\n0,a,1\n")
    assert list(open_table(tmp_path / "a.csv", "data").rows) == [{"question": "a", "answer": "1"}]
    (tmp_path / "a.json").write_text('{"prompt": "a", "answer": "1", "tests": [{"in": 1}]}')
    assert pairs(tmp_path / "a.json") == [("a", "1")]


def test_a_space_after_every_comma_is_no_part_of_a_cell(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, answer\na, "1,000"\n')
    assert pairs(tmp_path / "a.csv") == [("a", "1,000")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": }', "a.jsonl, line 3: expected one JSON object a line"),
        ("a.jsonl", b'{"a": 1\n{"a": 2}', "line 1: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n[1]', "line 2: .* found a list"),
        ("a.jsonl", b'{"a": "\xc3\xa9"}\n{"a": "\xe9"}', "line 2: the encoding is broken or mixed"),
        ("a.jsonl", b'{}\n{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "line 2: is nested deeper"),
        ("a.json", b"[" * 100_000, "nested deeper"),
        ("a.json", b'[{"a": 1},\n{"a": ]', "line 2: not valid JSON"),
        ("a.json", b"[1, 2]", "must hold a list of objects"),
        ("a.csv", b"prompt,answer\na,1\nb,1,000\n", "line 3: 3 cells, .* has 2; put quotes"),
        ("a.csv", b"prompt,answer\na,1\nTotal\n", "line 3: 1 cells"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2\n', "line 2: a quote is misplaced"),
        ("a.csv", b"prompt,answer,answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", b"prompt,answer,\na,1,000\n", "line 2: 3 cells"),
        ("a.csv", b"Text,Label\na,b\nc,answer\nd,e\n", "is the header line 1, or line 3"),
        ("a.csv", b"PK\3\4", "a spreadsheet; save it as CSV"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", None, "cannot read .*a.jsonl: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        pairs(tmp_path / name)


def test_a_row_past_a_limit_is_refused_in_any_form(tmp_path):
    large, endless = {"prompt": "a" * (MAX_CHARACTERS + 1)}, {"prompt": []}
    endless["prompt"].append(endless)
    (tmp_path / "a.jsonl").write_text(json.dumps(large))
    (tmp_path / "a.csv").write_text(f"prompt\n{large['prompt']}")
    for data in ([large], [endless], tmp_path / "a.jsonl", tmp_path / "a.csv"):
        with pytest.raises(ConfigError, match="than a row may be"):
            pairs(data)


def test_a_missing_column_lists_those_there_are(tmp_path):
    (tmp_path / "a.csv").write_text("Title\nprompt,Solution\na,1\n")
    with pytest.raises(ConfigError, match=r"\(line 3\) has no such .* are 'prompt', 'Solution'"):
        Split.open(Task(tmp_path / "a.csv", lambda answer: 0), "task", held_out=False)
