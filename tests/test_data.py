"""Rows from files as people save them, and from other libraries."""

import csv
import gzip
import json
import resource
import tracemalloc
from datetime import date
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from rlmesh import ConfigError, Task
from rlmesh.data.limits import MAX_CHARACTERS
from rlmesh.data.table import open_table
from rlmesh.rollout.split import Split
from rlmesh.run.identity import _legacy_digest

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
UNICODE = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be".split()
TEXTS = {
    "plain.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t or", "; or"),
    "title.csv": f"My prompts, second try\n\n,\n{CSV}",
    "sep.csv": f"sep=;\n{SEMICOLONS}",
    "headers.csv": CSV.replace("prompt,answer", " Prompt , ANSWER"),
    "blank.csv": CSV.replace("\nc,", "\n\n,\n \nc,") + "\n\n",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.jsonl": f"```\n{JSONL}```",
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
    for encoding in (*UNICODE, "cp1252"):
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
    assert _legacy_digest(table.rows) == "2807eb23422aae4b"  # as run folders have it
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


def test_a_long_error_of_the_hub_is_cut_between_words(monkeypatch):
    def refuse(*arguments, split):
        raise ConnectionError("Please try\nagain. " * 100)

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(ConfigError, match=r"says: (Please try again\. )+(Please (try )?)?\[\.+\]$"):
        pairs("owner/set")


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
        ("a.csv", b"text\nhello\nprompt\nbye\n", "is the header line 1, or line 3"),
        ("a.csv", b'Text,Label\n"a\nb",c\nd,answer\n', "is the header line 1, or line 4"),
        ("a.csv", b"Text,Label\n\na,b\n\nc,answer\n\nd,e", "is the header line 1, or line 5"),
        ("a.csv", b"prompt,label\nprompt,answer\na,b\n", "is the header line 1, or line 2"),
        ("a.jsonl", b'{"a": 1}\n// two', "line 2: .*JSON has no comments"),
        ("a.jsonl", b"{'a': 1}", "line 1: .*JSON needs double quotes"),
        ("a.jsonl.gz", gzip.compress(b"{}")[:-4], "a.jsonl.gz is not a whole compressed file"),
        ("a.arrow", b"ARROW1", "not a whole Arrow file"),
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


def rows_in(file, content, **task):
    """Save the content, and open it as a task does whose prompt column is `prompt`."""
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Split.open(Task(file, lambda completion: 0, **task), "task", False).table.rows)


@pytest.mark.parametrize(
    "text",
    ["„Fuß“", "„süß“ und „groß“", "é", "5 €", "«\xa0été\xa0»", "¿Qué año?", "90° ± ½", "Þór"],
)
def test_a_short_windows_1252_file_is_read_with_a_warning(tmp_path, capsys, text):
    assert rows_in(tmp_path / "a.csv", f"prompt\r{text}".encode("cp1252")) == [{"prompt": text}]
    assert "read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["cafÃ©", "\x1b[31mred\x1b[0m", "a\0", "한국어" * 99, "a +AGE- ~{"]
)
def test_unicode_is_never_taken_for_anything_else(tmp_path, text):
    for encoding in UNICODE:
        content = f"prompt\n{text}".encode(encoding)
        assert rows_in(tmp_path / "a.csv", content) == [{"prompt": text}], encoding


@pytest.mark.parametrize("text", ["café", "🙂", "2π", "şey", "„Fuß“", "it\u2019s", "中", "člověk"])
def test_utf8_with_a_stray_byte_is_refused_at_that_byte(tmp_path, text):
    with pytest.raises(ConfigError, match=r"line 3: .* byte 0xe9 is not utf-8; .*encoding="):
        rows_in(tmp_path / "a.csv", f"prompt\n{text}\n".encode() + b"caf\xe9\n")


def test_a_task_names_any_other_encoding(tmp_path):
    for text, encoding in (("Привет", "cp1251"), ("質問です", "shift_jis"), ("Spaß…", "cp1252")):
        content = f"prompt\n{text}".encode(encoding)
        assert rows_in(tmp_path / "a.csv", content, encoding=encoding) == [{"prompt": text}]
    with pytest.raises(ConfigError, match=r"'klingon'.* names no text encoding"):
        rows_in(tmp_path / "a.csv", "prompt\na", encoding="klingon")


def test_a_row_that_equals_the_header_or_looks_like_totals_is_kept_and_reported(tmp_path, capsys):
    rows = rows_in(tmp_path / "a.csv", "prompt,answer\na,1\nprompt,answer\nTotal,1\n")
    assert [row["prompt"] for row in rows] == ["a", "prompt", "Total"]
    warnings = capsys.readouterr().err
    assert "line 3: this row equals the header" in warnings
    assert "line 4: this looks like a row of totals" in warnings
    assert rows_in(tmp_path / "a.csv", "\ufeffprompt\na\n" * 2) == [{"prompt": "a"}] * 2


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ("question\na; b\nc; d\n", {"question": "a; b"}),
        (",question\n0,a\n1,b\n", {"question": "a"}),
        ("question,key\na,1,\nb,2,\n", {"question": "a", "key": "1"}),
        ("question,key,,\na,1\nb,2\n", {"question": "a", "key": "1"}),
        ("My questions\nquestion;key\na;1\n", {"question": "a", "key": "1"}),
        ("question;key\na|b;c|d\ne|f;g|h\n", {"question": "a|b", "key": "c|d"}),
        ("My questions\nquestion,key\na,\n", {"question": "a", "key": ""}),
        ("prompt\na\nb|prompt|c\nd\n", {"prompt": "a"}),
        ("Prompt\nprompt,key\na,1\n", {"prompt": "a", "key": "1"}),
        ("By,me\nOn,Monday\n\nprompt,key\na,1\n", {"prompt": "a", "key": "1"}),
    ],
)
def test_a_row_is_not_taken_for_the_header(tmp_path, content, first_row):
    prompt = "prompt" if "prompt" in first_row else str
    assert rows_in(tmp_path / "a.csv", content, prompt=prompt)[0] == first_row


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Hi" she said'],
        ['"Hi"', "b"],
        ['"open', "b", 'shut"'],
        ['"a" or "b"', '"c, d"'],
        ['"'],
        ['"Well, yes"', 'Say "no"'],
        ['"Well, yes"', "Well, no"],
    ],
)
def test_a_tsv_cell_keeps_its_quotation_marks_whether_or_not_it_was_quoted(tmp_path, prompts):
    rows = [{"prompt": prompt, "answer": "1"} for prompt in prompts]
    joined = "prompt\tanswer\n" + "".join(f"{prompt}\t1\n" for prompt in prompts)
    assert rows_in(tmp_path / "a.tsv", joined) == rows
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        quoted = pd.DataFrame(rows).to_csv(sep="\t", index=False, quoting=quoting)
        assert rows_in(tmp_path / "a.tsv", quoted) == rows


def test_the_quotes_that_a_program_adds_to_a_tsv_cell_are_removed(tmp_path):
    assert rows_in(tmp_path / "a.tsv", 'prompt\n"a, b"\n') == [{"prompt": "a, b"}]
    assert rows_in(tmp_path / "a.tsv", 'prompt\n"a\nb"\n') == [{"prompt": "a\nb"}]
    assert rows_in(tmp_path / "a.tsv", 'prompt\tn\n"a\tb"\t\n') == [{"prompt": "a\tb", "n": ""}]


MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": 'It\'s "} {" ...\n[é]\\'}]},
    {"role": "user", "content": [{"type": "text", "text": "a" * 200}] * 2},
]


def test_messages_that_pandas_saved_in_a_cell_are_messages_again(tmp_path):
    rows = [{"prompt": MESSAGES, "other": str(MESSAGES)}]
    with_arrays = pyarrow.Table.from_pylist(rows).to_pandas()
    assert isinstance(with_arrays["prompt"][0], np.ndarray)
    as_json = pd.DataFrame([rows[0] | {"prompt": json.dumps(MESSAGES)}])
    as_tuple = pd.DataFrame([rows[0] | {"prompt": tuple(MESSAGES)}])
    for frame in (pd.DataFrame(rows), with_arrays, as_json, as_tuple):
        assert rows_in(tmp_path / "a.csv", frame.to_csv()) == rows
        read_back = pd.read_csv(tmp_path / "a.csv", index_col=0)
        assert list(open_table(read_back, "data", prompt="prompt").rows) == rows


@pytest.mark.parametrize(
    "text",
    ["[1, 2]", "[INST] a", '[{"role": "admin"}]', f"{MESSAGES} Is this valid? It's [mine]", "[{"],
)
def test_a_text_that_begins_with_a_bracket_stays_text(tmp_path, text):
    content = pd.DataFrame({"prompt": [text]}).to_csv()
    assert rows_in(tmp_path / "a.csv", content) == [{"prompt": text}]


@pytest.mark.parametrize(
    "text",
    [str(MESSAGES)[:-30], str(np.array(MESSAGES * 600)), "[{'role': 'user', 'content': input()}]"],
    ids=["cut off", "abridged by numpy", "code"],
)
def test_messages_that_cannot_be_read_back_are_refused(tmp_path, text):
    with pytest.raises(ConfigError, match=r"\(line 2\): a cell looks like chat messages, but"):
        rows_in(tmp_path / "a.csv", pd.DataFrame({"prompt": [text]}).to_csv())


def test_messages_as_a_text_in_json_stay_text(tmp_path):
    row = {"prompt": str(MESSAGES)}
    assert rows_in(tmp_path / "a.jsonl", json.dumps(row)) == [row]


def save_workbook(file, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


def test_a_workbook_reads_as_its_csv_would(tmp_path):
    values = [(12, "12"), (0.1 + 0.2, "0.3"), (True, "TRUE"), (date(2024, 2, 1), "2024-02-01")]
    rows = [["My prompts"], [], ["Prompt", "Answer"], *PAIRS, *(("e", cell) for cell, _ in values)]
    file = save_workbook(tmp_path / "a.xlsx", Notes=[["by", "me"]], Rows=rows)
    assert pairs(file) == PAIRS + [("e", text) for _, text in values]
    assert open_table(file, "data", ["prompt"]).place(0) == f"row 0 of {file} (line 4)"


def test_a_workbooks_sheet_is_chosen_by_name_and_a_formula_needs_its_result(tmp_path):
    first = [["prompt"], ["a"]]
    second = [["prompt"], ["b"]]
    file = save_workbook(tmp_path / "a.xlsx", Test=first, Train=second)
    assert list(open_table(file, "data").rows) == [{"prompt": "b"}]
    assert list(open_table(file, "data", split="test").rows) == [{"prompt": "a"}]
    with pytest.raises(ConfigError, match="any of the sheets 'One', 'Two' could hold the rows"):
        pairs(save_workbook(file, One=first, Two=second))
    with pytest.raises(ConfigError, match="the formula in One!A2 has no saved result"):
        pairs(save_workbook(file, One=[["prompt"], ["=1+1"]]))
