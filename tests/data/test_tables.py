import csv
import gzip
import io
import random

import pandas as pd
import pytest

from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.tables import reader
from rf_prompt_peft.tables.columns import KEY_LAYOUTS, SCORE_LAYOUTS
from rf_prompt_peft.tables.writer import write_table
from rf_prompt_peft.utils.error_collector import ErrorCollector

LABEL_ALIASES = [["real", "Bonafide", "bona-fide", "GENUINE", "0"], ["fake", "Spoof", "1"]]
IDS = ["007", "NA", "null", "1e5", "José", "Müller_ß", "a,b", "a;b", 'say "hi"', "two words", "x\ny"]


@pytest.fixture
def parse_table(tmp_path):
    """A function that writes `content` to a file and returns the parsed table."""

    def write_and_read(content, required=("utt_id", "label"), layouts=None, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with ErrorCollector() as errors:
            return reader.read_table(tmp_path / name, errors, required, layouts=layouts)

    return write_and_read


@pytest.mark.parametrize("seed", range(150))
def test_rows_are_independent_of_dialect_and_encoding(parse_table, seed):
    rng = random.Random(seed)
    ids = rng.sample(IDS, 6)
    rows = [[name, f"audio/{index}.wav", rng.randrange(2), rng.gauss(0, 5)] for index, name in enumerate(ids)]
    decimal_separator, slash, order = rng.choice(".,"), rng.choice("/\\"), rng.sample(range(5), 5)
    header = rng.choice([["utt_id", "audio_path", "label", "score"], [" Utt ID", "Audio Path ", "LABEL", "Score"]])
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]), quoting=quoting)
    writer.writerows(rng.choice([[], [["Score per file"]], [["My clips", "", ""], []]]))
    formatted_rows = [
        [
            utt_id,
            path.replace("/", slash),
            rng.choice(LABEL_ALIASES[label]),
            repr(score).replace(".", decimal_separator),
        ]
        for utt_id, path, label, score in rows
    ]
    for row in [header, *formatted_rows]:
        writer.writerow([[*row, "note"][index] for index in order])
        writer.writerows(rng.choice([[], [], [[]], [[""] * 5]]))
    content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))

    assert parse_table(content, ("utt_id", "path", "label", "score")).to_numpy().tolist() == rows


@pytest.mark.parametrize("seed", range(60))
def test_written_table_round_trips(parse_table, tmp_path, seed):
    rng = random.Random(seed)
    ids = ["".join(rng.choices("ab07 ,;|\t\n\"'=+-@#\\éß語", k=rng.randint(1, 8))).strip() or "a" for _ in range(8)]
    table = pd.DataFrame({"utt_id": ids, "score": [rng.gauss(0, 1) * 10 ** rng.randint(-300, 300) for _ in ids]})
    write_table(tmp_path / "out.csv", table)
    assert (
        parse_table((tmp_path / "out.csv").read_bytes(), ("utt_id", "score")).to_numpy().tolist()
        == table.to_numpy().tolist()
    )


@pytest.mark.parametrize("seed", range(200))
def test_corrupt_row_raises_or_leaves_other_rows_intact(parse_table, seed):
    rng = random.Random(seed)
    rows = [[f"clip{index}", index % 2, index / 4] for index in range(8)]
    separator, corrupt_line = rng.choice(",;\t "), rng.randrange(9)
    lines = [separator.join(map(str, row)).encode() for row in [["id", "label", "score"], *rows]]
    offset, random_bytes = (
        rng.randrange(len(lines[corrupt_line])),
        bytes(rng.choices(b",;\t \n\r'#\\\"\0\xff\x81a1.", k=rng.randrange(4))),
    )
    lines[corrupt_line] = (
        lines[corrupt_line][:offset] + random_bytes + lines[corrupt_line][offset + rng.randrange(4) :]
    )
    try:
        table = parse_table(b"\n".join(lines), ("utt_id", "label", "score"))
    except DatasetError as error:
        assert "table.csv" in str(error)
    else:
        intact_rows = [row for number, row in enumerate(rows, 1) if number != corrupt_line]
        assert (
            len(table) == len(rows) and [row for row in table.to_numpy().tolist() if row in intact_rows] == intact_rows
        )


@pytest.mark.parametrize("separator", [" ", "  ", "\t", ",", ", ", ";"])
@pytest.mark.parametrize("preamble", ["", "\n", "Scores of my best system\n\n"])
def test_headerless_files_are_parsed(parse_table, separator, preamble):
    table = parse_table(
        f"{preamble}007{separator}-1.5 \r\n\r\nb{separator}2e-3\r\n", ("utt_id", "score"), SCORE_LAYOUTS
    )
    assert table.to_numpy().tolist() == [["007", -1.5], ["b", 0.002]]


def test_decimal_commas_are_parsed_in_space_separated_files(parse_table):
    assert parse_table("a 0,5\nb -1,25\n", ("utt_id", "score"), SCORE_LAYOUTS)["score"].tolist() == [0.5, -1.25]


def test_decomposed_accents_and_unicode_minus_are_normalized(parse_table):
    table = parse_table("id,score\nJose\u0301,\u22121.5\n2,\u22122\n3,\u22123\n", ("utt_id", "score"))
    assert table.iloc[0].tolist() == ["Jos\xe9", -1.5]


def test_gzip_files_are_decompressed(parse_table):
    assert parse_table(gzip.compress(b"id,label\na,spoof\n"), name="key.csv.gz")["label"].tolist() == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('Title\n\nid,label\n"a\nb",real\n\nc,maybe\n', r"table.csv: .*label \(1\): line 7 has 'maybe'"),
        ("id,label\n,real\nb,\n", r"(?s)2 errors.*utt_id.*line 2.*label.*line 3"),
        ("id,label\na,real,5\n", "more than 2 fields.*line 2"),
        ("id,label\na,real\nb,fake,1,2,3\n", "line 3"),
        ("id,label,Label\na,0,1\n", "two columns are named label"),
        ("id,class\na,0\n", "has no label column: found 'id,class'"),
        ("", "is empty"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00", "not a text table. It is an archive"),
    ],
)
def test_errors_report_location_and_cause(parse_table, content, message):
    with pytest.raises(DatasetError, match=message):
        parse_table(content)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("text_index", [0, 2])
@pytest.mark.parametrize(
    "texts",
    [['"Come', "No", 'so" she said'], ['"Come', "No", 'here"'], ['"Come', "No", "Yes"], ['"a', '"b', '"c'], ['"'] * 3],
)
def test_stray_quotes_do_not_merge_rows(parse_table, caplog, separator, text_index, texts):
    rows = [["id", "label"], ["a", "real"], ["b", "fake"], ["c", "real"]]
    for row, text in zip(rows, ["text", *texts], strict=True):
        row.insert(text_index, text)
    table = parse_table("\n".join(map(separator.join, rows)))
    assert table.to_numpy().tolist() == [["a", 0], ["b", 1], ["c", 0]] and table.index.tolist() == [2, 3, 4]
    assert "stray quotes" in caplog.text and "line 2" in caplog.text


def test_quoted_multiline_cell_is_one_row_even_after_a_stray_quote(parse_table):
    table = parse_table('id,label,text\na,real,"Come\nb,fake,"one, two, three\nfour, ""five"", six"\nc,real,x\n')
    assert table["utt_id"].to_dict() == {2: "a", 3: "b", 5: "c"}


def test_rows_above_the_header_log_a_warning(parse_table, caplog):
    assert len(parse_table("a,real\nid,label\nb,fake\n")) == 1 and "rows above the header on line 2" in caplog.text


@pytest.mark.parametrize("cell", ["nan", "inf", "1e999", "", "1,234", "1_0", "50%"])
def test_scores_must_be_plain_numbers(parse_table, cell):
    with pytest.raises(DatasetError, match="line 3"):
        parse_table(f"id;score\na;0.5\nb;{cell}\n", ("utt_id", "score"))


def test_first_row_with_invalid_label_is_not_skipped_as_title(parse_table):
    with pytest.raises(DatasetError, match="line 1 has 'spof'"):
        parse_table("S a - A01 spof\nS b - A01 spoof\n", layouts=KEY_LAYOUTS)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS", "MAX_LINE_LENGTH"])
def test_size_limits_are_enforced(parse_table, monkeypatch, limit):
    monkeypatch.setattr(reader, limit, 100)
    with pytest.raises(DatasetError, match="limit of 100"):
        parse_table("id,label\n" + "a,0\n" * 100 + "b" * 99 + ",0")


def test_formula_prefixes_are_escaped_and_restored(parse_table, tmp_path):
    ids = ["=1+1", "+a", "-b", "@c", "'=d", "''-e", "'plain", "f=g"]
    write_table(tmp_path / "out.csv", pd.DataFrame({"utt_id": ids, "score": -1.5}))
    content = (tmp_path / "out.csv").read_text()
    assert not [line for line in content.splitlines() if line[0] in "=+-@"]
    assert parse_table(content, ("utt_id", "score")).to_numpy().tolist() == [[name, -1.5] for name in ids]
