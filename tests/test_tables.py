import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hnp_pyro import InputError, read_table
from hnp_pyro.data import table_files
from hnp_pyro.data.cells import to_names, to_numbers
from hnp_pyro.data.dates import to_seconds
from hnp_pyro.data.table_files import open_table, write_csv

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
CLEAN = "time,site,depth\n2024-01-31 10:00,quay,1.5\n2024-02-01 10:30,quay,-2.25\n2024-02-02 00:00,Å,30\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "rows [1].CSV"


def read(path, text, **keywords):
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(path, "time", "depth", "site", **keywords)


@seeded
@given(
    rows=st.lists(
        st.tuples(
            st.integers(0, 2 * 10**9),
            st.sampled_from(["quay", "a, b; c", 'the "old" pier', "NA", "007", "港", "two\nlines"]),
            st.floats(-1e15, 1e15),
        ),
        min_size=1,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    dates=st.sampled_from(["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"]),
    above=st.sampled_from([[], [["Depth report"], []], [["site", "all"], ["", "", ""]]]),
    order=st.permutations(range(3)),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_however_it_is_saved_a_table_reads_the_same(
    path, rows, separator, mark, dates, above, order, line_end, encoding
):
    rows = [*rows, (1706700000, "quay", 0.5)]  # the 31st and a lone decimal settle what could be read two ways
    cells = [(pd.Timestamp(t, unit="s").strftime(dates), site, repr(y).replace(".", mark)) for t, site, y in rows]
    lines = [
        [row[place] for place in order] for row in [("Time", "SITE ", "depth"), *cells, (cells[0][0], "quay", "N/A")]
    ]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=line_end).writerows(
            [*above, *lines[:2], [], *lines[2:], [""] * 3]
        )
    pool = read_table(path, "time", "depth", "site")
    assert list(zip(pool.x[:, 0], pool.task, pool.y[:, 0])) == rows


@seeded
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 8), st.binary(max_size=3) | st.sampled_from([b'"', b",", b"\n", b"e9"])
)
def test_a_damaged_file_is_read_or_refused_in_one_line(path, place, lost, inserted):
    try:
        pool = read(path, CLEAN.encode()[:place] + inserted + CLEAN.encode()[place + lost :], kind="regression")
    except InputError as error:
        assert path.name in str(error)
    else:
        assert np.isfinite(pool.x).all() and np.isfinite(pool.y).all() and 1 <= len(pool) <= 3


@seeded
@given(st.lists(st.text("=+-@\t\r\n1a(,\"' ", min_size=2, max_size=5), min_size=1, max_size=5), st.floats(-1e9, 1e9))
def test_written_names_stay_text_and_numbers_stay_numbers(path, names, number):
    write_csv(pd.DataFrame({names[0]: names, "number": number}), path)
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    for name, cell in zip([names[0], *names], [header[0], *(row[0] for row in rows)], strict=True):
        assert cell in (name, "'" + name)
        assert cell.strip()[:1] not in set("=+-@") or cell.strip().strip("+-1,") == ""
    assert {float(row[1]) for row in rows} == {number}


def test_a_guarded_name_reads_back_as_itself(path):
    write_csv(pd.DataFrame({"site": ["=A1", "-x"]}), path)
    assert to_names(open_table(path)["site"]).tolist() == ["=A1", "-x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", "#DIV/0!"), "row 2 of column 'depth' holds '#DIV/0!'"),
        ("Title\n\n" + CLEAN.replace("30\n", "30 m\n"), "row 6 of column 'depth'"),
        (CLEAN.replace("1.5", "inf"), "finite"),
        (CLEAN.replace("1.5", "1,5"), "row 2 has 4 cells, while the header has 3"),
        (CLEAN.replace("1.5", '"1,5"'), "mixes commas with points"),
        ('time,site,depth\n1,a,"1,234"\n2,a,987\n', "thousands"),
        ("time;site;depth\n1;a;1.234\n2;a;987\n", "thousands"),
        ("time,site,depth\n01/02/2024,a,1.5\n02/02/2024,a,1.5\n", "day first or month first"),
        (CLEAN.replace("2024-02-01 10:30", "soon"), "row 3 .* not a date"),
        (CLEAN.replace("quay,-2.25", "-2.25"), "row 3 has 2 cells"),
        ("Title\n" + CLEAN.replace(",30\n", "\n"), "row 5 has 2 cells"),
        ("time,site,depth\n1,a,1,5\n2,a,2,5\n", "row 2 has 4 cells"),
        ("time,site,depth\n1,a,<0.5\n2,a,<0.5\n3,a,<0.5\n4,a,1.1\n", "'<0.5'"),
        ("time,site,depth\n1,a,ND\n2,a,ND\n3,a,ND\n4,a,1.1\n", "'ND'"),
        (CLEAN.replace("10:30", "10:30+01:00"), "row 2 .* no time zone"),
        (CLEAN.replace("Å", "Quay"), "'Quay', while other rows hold 'quay'"),
        (CLEAN + "2024-02-02 00:00,Total,29.25\n", "totals"),
        ("time,site,depth,depth\n1,a,1,2\n", "2 columns named"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("time,site,depth\n", "no rows"),
        ("", "empty"),
    ],
)
def test_what_cannot_be_read_for_certain_is_named(path, text, message):
    with pytest.raises(InputError, match=message):
        read(path, text)


def test_parquet_and_frames_give_the_csv_files_pool(path, tmp_path):
    expected = read(path, CLEAN).fingerprint()
    frame = pd.read_csv(path, parse_dates=["time"]).astype({"site": "category"})
    frame.set_index("time").to_parquet(tmp_path / "rows.parquet")
    for source in frame, tmp_path / "rows.parquet":
        assert read_table(source, "time", "depth", "site").fingerprint() == expected
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "rows.parquet").read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        read_table(tmp_path / "cut.parquet", "time", "depth")


def test_whole_numbers_are_classes_or_amounts_only_when_the_user_says():
    frame = pd.DataFrame({"x": [0.1, 0.2, 0.3, 0.4], "y": [1.0, 2.0, 1.0, np.nan]})
    with pytest.raises(InputError, match="classes or amounts"):
        read_table(frame, "x", "y")
    assert read_table(frame, "x", "y", kind="classification").y.tolist() == ["1", "2", "1"]
    assert read_table(frame, "x", "y", kind="regression").y.tolist() == [[1], [2], [1]]


def test_a_column_named_split_is_honoured_and_is_no_input():
    frame = pd.DataFrame({"x": [0.1, 0.2, 0.3], "y": ["a", "b", "a"], "Split": ["Train", "validation", "test "]})
    pool = read_table(frame, "*", "y")
    assert pool.split.tolist() == ["train", "val", "test"] and pool.x.shape == (3, 1)
    with pytest.raises(InputError, match="row 2 .* train, val or test"):
        read_table(frame.replace("test ", "tset"), "x", "y")


def test_a_window_runs_along_the_dates_wherever_they_are_listed():
    frame = pd.DataFrame({"wind": [3.5, 4], "day": ["1970-01-02", "1970-01-03"], "y": [0.5, 1]})
    pool = read_table(frame, ["wind", "day"], "y", window="7d")
    assert pool.x.tolist() == [[86400, 3.5], [172800, 4]] and pool.window == 7 * 86400


def test_cells():
    assert to_numbers(pd.Series(["2,720", "−3,105"]), comma_is_usual=True).tolist() == [2.72, -3.105]
    assert to_numbers(pd.Series(["TRUE", "false", " +1e2 "])).tolist() == [1, 0, 100]
    assert to_seconds(pd.Series(["1970-01-01T02:00+01:00", "1970-01-01 02:00Z"])).tolist() == [3600, 7200]
    assert to_names(pd.Series(["QUAY", "3.0", "Aa", "AA"]), known=["quay"]).tolist() == ["quay", "3", "Aa", "AA"]


def test_a_file_over_the_limit_is_refused_unread(path, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_TABLE_BYTES", 10)
    with pytest.raises(InputError, match="limit"):
        read(path, b"\xff" * 11)
