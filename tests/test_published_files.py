"""Files as they are published: codes for missing values, dates in any style, other encodings and formats."""

import gzip

import numpy as np
import pandas as pd
import pytest

import hnp_pyro
from hnp_pyro import InputError, predict_table, read_table
from hnp_pyro.cli import main
from hnp_pyro.data.dates import to_seconds

HOURS = pd.date_range("2004-03-12 18:00", periods=12, freq="h")
CLEAN = pd.DataFrame({"time": HOURS, "site": ["Å", "é"] * 6, "level": np.arange(12) / 4 + 0.5})
SECONDS = 1079114400 + 3600 * np.arange(12)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="rows.csv"):
    with open(name, "wb") as file:
        file.write(text.encode() if isinstance(text, str) else text)
    return name


def test_every_format_gives_the_same_pool():
    text = CLEAN.to_csv(index=False, lineterminator="\n")
    header, body = text.split("\n", 1)
    CLEAN.to_excel("rows.xlsx", index=False, startrow=2)
    for source, encoding in (
        ("rows.xlsx", None),
        (saved(gzip.compress(text.encode()), "rows.csv.gz"), None),
        (saved(text.encode("cp1252"), "windows.csv"), "cp1252"),
        (saved(text.replace(",", "\t").encode("utf-16"), "unicode.txt"), "utf-16"),
        (saved(text.replace("\n", ",,\n"), "all.csv"), None),
        (saved(f"{header},,\n{body}", "header.csv"), None),
        (saved(header + "\n" + body.replace("\n", ",\n"), "body.csv"), None),
    ):
        pool = read_table(source, "time", "level", "site", encoding=encoding)
        assert pool.fingerprint() == read_table(CLEAN, "time", "level", "site").fingerprint()


def test_damaged_files_are_named():
    packed = gzip.compress(CLEAN.to_csv().encode())
    for name in saved(packed[:-12], "cut.csv.gz"), saved("time,level", "plain.csv.gz"), saved("x", "text.xlsx"):
        with pytest.raises(InputError, match=f"{name} cannot be read"):
            read_table(name, "time", "level")
    with pytest.raises(InputError, match="unknown encoding"):
        read_table(saved("time,level"), "time", "level", encoding="ansi-ish")
    CLEAN.astype({"level": object}).replace(1.25, "#DIV/0!").to_excel("error.xlsx", index=False)
    with pytest.raises(InputError, match="row 5 of column 'level'"):
        read_table("error.xlsx", "time", "level")


def test_a_continental_log_takes_one_command():
    levels = [f"{level}".replace(".", ",") for level in CLEAN["level"]]
    levels[3], levels[8] = "-200", "-200,0"
    lines = [f"{hour:%d/%m/%Y;%H.%M.%S};{level};;\n" for hour, level in zip(HOURS, levels)]
    saved("Date;Time;CO(GT);;\n" + "".join(lines) + ";;;;\n")
    command = "predict --context rows.csv --x Date,Time --y CO(GT) --missing -200 --out out.csv"
    assert main(command.split()) == 0
    out = pd.read_csv("out.csv")
    np.testing.assert_allclose(out["CO(GT)"], CLEAN["level"], atol=0.2)
    assert out["CO(GT)_mean"].dropna().index.tolist() == [3, 8] and list(out)[:3] == ["Date", "Time", "CO(GT)"]
    model = hnp_pyro.build(read_table("rows.csv", ["Time", "Date"], "CO(GT)", missing=-200))
    assert read_table("rows.csv", model=model).x[:, 0].tolist() == np.delete(SECONDS, [3, 8]).tolist()


def test_a_workbooks_date_and_time_are_joined():
    CLEAN.assign(day=HOURS.date, time=HOURS.time).to_excel("rows.xlsx", index=False)
    assert read_table("rows.xlsx", ["day", "time"], "level").x[:, 0].tolist() == SECONDS.tolist()


def test_a_code_empties_an_input():
    rows = pd.DataFrame({"x": [1, -99, 3], "kind": ["a", "b", "unknown"], "y": [0.5, 1, 2]})
    assert read_table(rows, "*", "y", missing=[-99, "unknown"]).x.tolist() == [
        [1, 0, 1, 0, 0],
        [2, 0, 0, 1, 1],
        [3, 1, 0, 0, 0],
    ]


@pytest.mark.parametrize("name", ["NA", "null", "N/A", "Nan", "None"])
def test_beside_empty_cells_any_word_is_a_class(name):
    out = predict_table(None, saved(f"x,y\n1,EU\n1.1,EU\n5,{name}\n5.1,{name}\n5.05,\n"), x="x", y="y")
    assert out["y"].tolist() == ["EU", "EU", name, name, name] and out["y_predicted"].count() == 1


def test_without_empty_cells_the_user_says_what_na_is():
    path = saved("x,y\n1,EU\n5,NA\n9,AS\n")
    with pytest.raises(InputError, match="row 3 .* --missing NA"):
        read_table(path, "x", "y")
    assert read_table(path, "x", "y", missing="NA").y.tolist() == ["EU", "AS"]
    assert read_table(path, "x", "y", missing="").y.tolist() == ["EU", "NA", "AS"]
    assert read_table(saved("x,y\n1,1\n5,NA\n9,2\n"), "x", "y", kind="classification").y.tolist() == ["1", "2"]


@pytest.mark.parametrize(
    "spelling", ["%m/%d/%Y %I:%M %p", "%d %B %Y %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "%d %b %Y %H:%M"]
)
def test_the_first_and_last_dates_do_not_decide_alone(spelling):
    times = pd.Series(pd.date_range("2023-05-01", "2024-05-01", periods=25))
    assert to_seconds(times.dt.strftime(spelling)).tolist() == to_seconds(times).tolist()


def test_every_row_of_the_context_settles_the_order_of_day_and_month():
    days = [f"{day:02}/01/2024,{day / 10 if day != 4 else ''}\n" for day in range(1, 15)]
    context = saved("day,depth\n" + "".join(days))
    assert predict_table(None, context, x="day", y="depth")["depth_mean"][3] == pytest.approx(0.4, abs=0.1)
    out = predict_table(None, context, pd.DataFrame({"day": ["04/01/2024"]}), x="day", y="depth")
    assert out["depth_mean"][0] == pytest.approx(0.4, abs=0.1)
    late_gap = saved("day,depth\n01/02/2024,0.5\n02/02/2024,0.6\n13/02/2024,\n")
    assert np.diff(read_table(late_gap, "day", "depth").x[:, 0]).tolist() == [86400]


def test_a_zone_on_one_side_only_is_refused():
    zoned = CLEAN.assign(time=HOURS.tz_localize("Europe/Paris"))
    for context, query in (zoned, CLEAN), (CLEAN, zoned), (zoned.astype(str), CLEAN.astype(str)):
        with pytest.raises(InputError, match="time zone"):
            predict_table(None, context, query[["time"]], x="time", y="level")


def test_a_header_too_long_for_one_field_is_read():
    wide = pd.DataFrame(np.ones((2, 700))).add_prefix("g" * 200).assign(kind=["a", "b"])
    assert read_table(saved(wide.to_csv(index=False)), "g*", "kind").x.shape == (2, 700)
