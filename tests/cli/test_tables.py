"""Tables as people save and type them: the clean result, or a message that names the cause."""

import json
import shlex
import subprocess

import numpy as np
import openpyxl
import pandas as pd
import pytest

import dask_stability as dst
from tests.cli import test_cli
from tests.cli.test_cli import AUDIT

pytestmark = pytest.mark.thorough

run, table = test_cli.run, test_cli.table
RIDGE = *AUDIT, "--model", "ridge"
LOGISTIC = *AUDIT, "--model", "logistic"
NAMES = [f"Z{first}{second}" for first in "abcdefghij" for second in "abcdefgh"]


def as_a_shell_reads(message):
    """The arguments that a real shell makes of a message's command."""
    command = message.partition("If you agree, run:\n")[2]
    assert command.startswith("dask-stability audit ")
    script = "printf '%s\\0'" + command.removeprefix("dask-stability")
    return subprocess.check_output(["sh", "-c", script]).decode().split("\0")[:-1]


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (lambda t: t.to_csv(sep=";", index=False, lineterminator="\r\n").encode("utf-8-sig"), []),
        (
            lambda t: (
                t.to_csv(sep="\t", index=False).replace("\n", "\n\n", 3) + "\t\t\t\n"
            ).encode(),
            [],
        ),
        (lambda t: t.to_csv(index=False).replace(",", " , ").encode(), ["--sep", ","]),
        (
            lambda t: t.to_csv(sep=";", decimal=",", index=False).encode("cp1252"),
            ["--decimal", ",", "--encoding", "cp1252"],
        ),
        (lambda t: ("My trial\n\n" + t.to_csv(index=False)).encode(), ["--skip-rows", 2]),
        (
            lambda t: t.to_csv(na_rep="?").encode(),
            ["--na-values", "?", "--features", "dose,age,site"],
        ),
        (lambda t: t.rename(columns=str.upper).to_csv(index=False).encode(), []),
        (lambda t: t.to_parquet(), []),
        (lambda t: t.to_csv(index=False, sep=" ", na_rep="NA").replace(" ", "  ").encode(), []),
        (lambda t: t.to_csv(index=False).replace("\n", ",,\n", 1).encode(), []),
        (lambda t: t.set_axis(t["age"].rename("family")).to_parquet(), []),
        (lambda t: t.astype({"site": "category"}).to_parquet(), []),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(run, table, tmp_path, save, options):
    data = save(table)
    path = tmp_path / ("saved.parquet" if data.startswith(b"PAR1") else "saved.csv")
    path.write_bytes(data)
    expected = run(*AUDIT, "clean.csv", "--model", "ridge")
    assert expected[0] == 0 and run(*AUDIT, path, "--model", "ridge", *options)[:2] == expected[:2]


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda t: t.to_csv(sep=";", decimal=",", index=False), "--decimal"),
        (lambda t: "Results of my trial\n" + t.to_csv(index=False), "--skip-rows"),
        (
            lambda t: t.assign(age=[*t["age"][:79], "old"]).to_csv(index=False),
            "'old' in data row 80",
        ),
        (
            lambda t: t.assign(age=t["age"].astype(str) + " kg").to_csv(index=False),
            "holds numbers, but",
        ),
        (
            lambda t: t.assign(größe=t["dose"]).to_csv(index=False),
            "missing value(s), the first in data row 4",
        ),
        (lambda t: t.to_csv(), "row ids"),
        (lambda t: t.assign(patient=[f"P{i}" for i in range(80)]).to_csv(index=False), "row ids"),
        (lambda t: t.assign(seen="01/02/2024").to_csv(index=False), "dates"),
        (lambda t: t.assign(größe=np.arange(80) % 4).to_csv(index=False), "--task"),
        (lambda t: t.to_csv(index=False).replace("Köln", "köln.", 1), "both 'köln.' and 'Köln'"),
        (lambda t: t.to_csv(index=False) + f",{t['age'].sum()},0,Total", "total of the others"),
        (lambda t: t.to_csv(index=False) + "0.1,50,0.2,Average", "labelled 'Average'"),
        (lambda t: t.to_csv(index=False).replace("\n", "\n1,2,3,Total\n", 1), "row 1 is labelled"),
        (
            lambda t: (
                t.assign(dose=-1.5, age=-t["age"]).to_csv(index=False)
                + f"-120,{-t['age'].sum()},0,"
            ),
            "total of the others",
        ),
        (lambda t: t.to_csv(index=False, sep=" "), "row 4 has too few fields"),
        (
            lambda t: t.to_csv(index=False).replace("Århus", '"Århus').replace("Köln", 'Köln"', 1),
            "quote in data row 1 takes the next 2",
        ),
        (
            lambda t: t.assign(n=[f"{i % 33} years" for i in range(80)]).to_csv(index=False),
            "'0 years'",
        ),
        (
            lambda t: t.assign(n=[f"{1980 + i % 33}-03" for i in range(80)]).to_csv(index=False),
            "dates",
        ),
        (lambda t: "", "Cannot read"),
        (lambda t: t.to_csv(index=False).replace(",\n", "\n"), "row 6 has too few fields"),
        (lambda t: t.assign(first=[*NAMES[:70], *NAMES[:10]]).to_csv(index=False), "--drop first"),
        (lambda t: t.assign(case=[*range(79), 0]).to_csv(index=False), "--drop case"),
        (lambda t: t.assign(pid=[*range(0, 553, 7), 0]).to_csv(index=False), "--drop pid"),
        (lambda t: t.to_csv(index=False).replace("site", ""), "no name of its own"),
        (lambda t: t.to_csv(index=False).replace("\n", "\nmg,years,cm,\n", 1), "if units"),
        (lambda t: t.to_csv(index=False).replace("\n", "\n-,-,-,\n", 1), "if units"),
        (lambda t: t.to_csv(index=False) * 2, "row 81 repeats the header"),
        (lambda t: t.assign(seen="31 Jan 2024").to_csv(index=False), "dates"),
        (lambda t: t.assign(n=np.resize(["1", "2", "?"], 80)).to_csv(index=False), "--na-values"),
        (lambda t: t.assign(n=np.resize(["None", "1", "2"], 80)).to_csv(index=False), "'None'"),
        (lambda t: t.assign(n=[*[1, 2] * 39, 3, "3 kg"]).to_csv(index=False), "'3 kg'"),
    ],
)
def test_what_is_ambiguous_gets_a_message_that_names_the_cause(run, table, tmp_path, save, words):
    (tmp_path / "saved.csv").write_text(save(table), "utf-8")
    code, out, err = run(*AUDIT, "saved.csv", "--model", "tree")
    assert (code, out) == (1, "") and words in err


@pytest.mark.parametrize(
    ("name", "save", "options"),
    [
        ("t.xlsx", lambda t, path: t.to_excel(path, index=False), []),
        ("t.xlsx", lambda t, path: t.astype("str").to_excel(path, index=False), []),
        ("t.xlsx", lambda t, path: t.to_excel(path, index=False), ["--decimal", ","]),
        (
            "t.xlsx",
            lambda t, path: t.to_excel(path, index=False, sheet_name="2024", startrow=2),
            ["--sheet", "2024", "--skip-rows", 2],
        ),
        ("t.dta", lambda t, path: t.to_stata(path, write_index=False, version=118), []),
        (
            "t.dta",
            lambda t, path: t.astype({"site": "category"}).to_stata(
                path, write_index=False, version=118
            ),
            [],
        ),
        ("t.csv", lambda t, path: t.to_csv(path, index=False, na_rep="\t? "), ["--na-values", "?"]),
        ("t.csv", lambda t, path: t.to_csv(path, index=False, na_rep=" NA "), []),
        (
            "t.csv",
            lambda t, path: t.to_csv(path, index=False, sep=";", decimal=",", na_rep="? "),
            ["--na-values", " ?", "--decimal", ","],
        ),
        (
            "t.parquet",
            lambda t, path: t.fillna({"dose": -99}).to_parquet(path),
            ["--na-values", "-99"],
        ),
    ],
)
def test_formats_and_missing_marks_give_the_clean_result(run, table, name, save, options):
    save(table, name)
    expected = run(*RIDGE, "clean.csv")
    assert expected[0] == 0 and run(*RIDGE, name, *options)[:2] == expected[:2]


def test_a_workbook_with_text_among_numbers_names_the_cause(run, table):
    table.assign(age=[*table["age"][:79], "old"]).to_excel("t.xlsx", index=False)
    assert "'old' in data row 80" in run(*RIDGE, "t.xlsx")[2]
    table.to_excel("t.xlsx", index=False, startrow=1, startcol=1)
    assert "--skip-rows" in run(*RIDGE, "t.xlsx")[2]


def test_a_labelled_value_in_stata_does_not_make_categories(run, table):
    table["age"] = [999, *table["age"][1:].astype(int)]
    table.to_stata("t.dta", write_index=False, version=118, value_labels={"age": {999: "refused"}})
    assert "'refused' in data row 1" in run(*RIDGE, "t.dta")[2]
    assert "age (1 missing)" in run(*RIDGE, "t.dta", "--na-values", "refused")[2]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_file_with_no_header_loses_no_row(run, table, name):
    save = table.to_csv if name == "t.csv" else table.to_excel
    save(name, index=False, header=False)
    for target in "größe", table["größe"][0]:
        code, _, err = run(*RIDGE, name, "--target", target)
        assert code == 1 and "--no-header" in err
    assert "heads V3" in err
    code, out, err = run(*RIDGE, name, "--no-header", "--target", "V3")
    assert out == run(*RIDGE, "clean.csv")[1] and "Using 80 rows" in err


def test_decimal_commas_are_not_taken_for_the_separator(run, table):
    table.dropna().to_csv("t.csv", index=False, header=False, sep=";", decimal=",")
    code, _, err = run(*RIDGE, "t.csv", "--no-header", "--target", "V1")
    assert code == 1 and "several fields" in err


@pytest.mark.parametrize("values", [[1, 0], ["yes", "no"]])
def test_a_class_is_not_taken_for_the_targets_name(run, table, values):
    table.assign(größe=values * 40).to_csv("t.csv", index=False, header=False)
    assert "--no-header" in run(*LOGISTIC, "t.csv", "--target", values[0])[2]


@pytest.mark.parametrize(
    ("names", "options"),
    [("0 1 2 3", []), ("400 410 y site", []), ("2019 2020 2021 site", ["--header"])],
)
def test_numbers_may_be_names(run, table, names, options):
    table.to_csv("t.csv", index=False, header=names.split())
    found = run(*RIDGE, "t.csv", "--target", names.split()[2], *options)
    assert found[:2] == run(*RIDGE, "clean.csv")[:2]


def test_the_rows_and_columns_used_go_to_standard_error(run, table):
    _, out, err = run(*RIDGE, "clean.csv", "--drop", "age")
    assert json.loads(out) and err.splitlines()[:5] == [
        "Using 80 rows and 2 predictor(s).",
        "  Target: größe (a quantity)",
        "  Numbers: dose (1 missing)",
        "  Categories: site (3 values, 1 missing)",
        "  Not used: age",
    ]


@pytest.mark.parametrize(("label", "options"), [("None", []), ("NA", ["--not-na", "NA"])])
def test_a_class_may_be_spelled_like_a_gap(run, table, label, options):
    table.assign(größe=[label, "Apnea"] * 40).to_csv("t.csv", index=False)
    assert run(*LOGISTIC, "t.csv", "--store", "s", *options)[0] == 0
    assert label in dst.open_predictions("s")["classes"]
    if options:
        assert "--not-na" in run(*LOGISTIC, "t.csv")[2]


def test_none_among_measurements_is_missing(run, table):
    table.astype(object).fillna({"dose": "None"}).to_csv("t.csv", index=False)
    assert run(*RIDGE, "t.csv")[:2] == run(*RIDGE, "clean.csv")[:2]


@pytest.mark.parametrize(
    "values",
    [
        ["1Story", "1.5Fin", "2.5Unf"],
        ["< 0 DM", "> 200 DM", "unknown"],
        ["0", "1", "2", "3+"],
        ["None", "Brick", "Stone"],
        ["Brick", "Stone", "[Not Available]"],
        ["Average", "Good", "Total"],
        ["Flat 3, 12 High St\nLeeds, UK", "none"],
    ],
)
def test_a_few_distinct_values_are_categories(run, table, values):
    table.assign(kind=np.resize(values, 80)).to_csv("t.csv", index=False)
    code, _, err = run(*RIDGE, "t.csv")
    assert code == 0 and f"kind ({len(values)} values)" in err


def test_prices_are_not_classes(run, table):
    table.assign(größe=(1e5 + 1e4 * table["größe"]).round()).to_csv("t.csv", index=False)
    assert "a quantity" in run(*AUDIT, "t.csv", "--model", "tree")[2]
    code, _, err = run(*LOGISTIC, "t.csv")
    assert code == 1 and "regression model" in err


def test_one_command_settles_every_doubt_and_keeps_text_as_text(run, table, tmp_path):
    odd = "it's $(touch made), `touch made`\n*  " + "long" * 200
    doubtful = {
        odd: [f"Person {i}" for i in range(80)],
        "-id": range(80),
        "seen": "2024-01-31",
        "ticket": [f"PC {i}" if i % 4 == 0 else i // 2 for i in range(80)],
    }
    table.assign(**doubtful).to_csv("my $file.csv", sep=";", decimal=",", na_rep="?", index=False)
    code, out, err = run(*RIDGE, "--sep", ";", "--", "my $file.csv")
    assert (code, out) == (1, "")
    assert run(*as_a_shell_reads(err))[:2] == run(*RIDGE, "clean.csv")[:2]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("marks", [",.", ".,", "\u00a0,", "'."])
def test_a_notation_that_is_clear_is_suggested(run, table, marks):
    table = table.assign(dose=table["dose"] * 1000 + 0.5, größe=table["größe"].round())
    table = table.astype({"age": int, "größe": int})
    table.to_csv("clean.csv", index=False)
    written = table["dose"].map("{:,.1f}".format, na_action="ignore")
    table.assign(dose=written.str.translate(str.maketrans(",.", marks))).to_csv(
        "t.csv", index=False
    )
    assert run(*as_a_shell_reads(run(*RIDGE, "t.csv")[2]))[:2] == run(*RIDGE, "clean.csv")[:2]


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"age": [f"1,{i}" for i in range(100, 180)]}, [], "--thousands"),
        ({"age": [f"1.{i}" for i in range(100, 180)]}, ["--decimal", ","], "--thousands"),
        ({"age": [f"{i},5" for i in range(80)]}, ["--thousands", ","], "--decimal"),
        ({"age": [*range(79), "1,5"]}, [], "decimal point"),
        ({"größe": [*range(79), "tall"]}, [], "'tall'"),
        ({"größe": [*range(79), "?"]}, [], "missing value"),
        ({"größe": [1, 2, 3, 4] * 20}, [], "--task"),
    ],
)
def test_no_command_makes_a_choice_that_is_the_users(run, table, change, options, words):
    table.assign(**change, seen="2024-01-31").to_csv("t.csv", index=False)
    code, _, err = run(*AUDIT, "t.csv", "--model", "tree", *options)
    assert code == 1 and words in err and "--drop seen" in err
    assert "dask-stability" not in err and shlex.join(["--drop", "größe"]) not in err


@pytest.mark.parametrize(
    "codes",
    [
        ["1.1", "1.10", "038", "38", "250", "250.0"],
        *([str(start + i) for i in range(6)] for start in (10**17, 3 * 10**19)),
    ],
)
@pytest.mark.parametrize("end", ["", ",,,,\n"])
def test_codes_that_numbers_would_merge_stay_apart(run, table, tmp_path, codes, end):
    text = table.assign(k=np.resize([*codes, f"{codes[0]} "], 80)).to_csv(index=False)
    (tmp_path / "t.csv").write_text(text + end, "utf-8")
    assert "k (6 groups)" in run(*RIDGE, "t.csv", "--groups", "k")[2]
    assert "k (6 values)" in run(*RIDGE, "t.csv", "--categorical", "k")[2]


def test_groups_that_numbers_keep_apart_sort_as_numbers(run, table):
    table.assign(k=np.resize(list("abcd"), 80)).to_csv("t.csv", index=False)
    table.assign(k=[1.0, 2, 10, 11, 1, 2, 10, 11] * 10).to_excel("t.xlsx", index=False)
    table.assign(k=[1, 2, 10, 11] * 20).to_csv("n.csv", index=False)
    found = {run(*RIDGE, name, "--groups", "k")[:2] for name in ("t.csv", "t.xlsx", "n.csv")}
    assert [code for code, _ in found] == [0]


def test_a_repeated_label_in_stata_gets_advice(run, table):
    labels = {"k": {1: "low", 2: "low"}}
    table.assign(k=[1, 2] * 40).to_stata("t.dta", version=118, value_labels=labels)
    assert "labels for column k are not unique. Mend that" in run(*RIDGE, "t.dta")[2]


@pytest.mark.parametrize("mark", ["[Not Available]", "UNKNOWN", "Not recorded", "(missing)", "N/a"])
def test_a_missing_mark_costs_no_predictor_and_is_no_class(run, table, mark):
    table.to_csv("t.csv", index=False, na_rep=mark)
    assert run(*as_a_shell_reads(run(*RIDGE, "t.csv")[2]))[:2] == run(*RIDGE, "clean.csv")[:2]
    table.assign(größe=["yes", "no", "no", mark] * 20).dropna().to_csv("t.csv", index=False)
    code, _, err = run(*LOGISTIC, "t.csv")
    assert code == 1 and shlex.join(["--na-values", mark]) in err
    assert "3 classes" in run(*LOGISTIC, "t.csv", "--not-na", mark)[2]


@pytest.mark.parametrize(
    ("column", "flaw"), [("site", "köln"), ("age", "refused"), ("age", "<18"), ("age", np.inf)]
)
def test_no_suggestion_drops_a_predictor_over_a_flaw(run, table, column, flaw):
    table.assign(**{column: [*table[column][:79], flaw]}).to_csv("t.csv", index=False)
    code, _, err = run(*RIDGE, "t.csv")
    assert code == 1 and str(flaw) in err and "--drop" not in err


def test_a_workbook_is_read_as_it_is_seen(run, table):
    with pd.ExcelWriter("t.xlsx") as book:
        table[:50].to_excel(book, sheet_name="old", index=False)
        table.to_excel(book, sheet_name="current", index=False, startrow=1)
    book = openpyxl.load_workbook("t.xlsx")
    book["old"].sheet_state, book.active = "hidden", 1
    book["current"].merge_cells("A1:D1")  # a title
    book.save("t.xlsx")
    assert run(*RIDGE, "t.xlsx", "--skip-rows", 1)[:2] == run(*RIDGE, "clean.csv")[:2]
    book["current"].merge_cells("D10:D14")
    book.save("t.xlsx")
    assert "D10:D14 are merged" in run(*RIDGE, "t.xlsx", "--skip-rows", 1)[2]


def test_a_parquet_index_can_be_named(run, table):
    families = table.assign(family=np.arange(80) // 2)
    families.set_index("family").to_parquet("t.parquet")
    families.to_csv("t.csv", index=False)
    for options in ("--groups", "family"), ("--features", "family,age"):
        code, out, _ = run(*RIDGE, "t.parquet", *options)
        assert code == 0 and out == run(*RIDGE, "t.csv", *options)[1]


@pytest.mark.parametrize("name", ["t.xpt", "t.sav"])
def test_sas_and_spss_files_give_the_clean_result(run, table, name):
    pyreadstat = pytest.importorskip("pyreadstat")
    table = table.rename(columns={"größe": "y"}).assign(smokes=[0.0, 1.0] * 40)
    table.to_csv("t.csv", index=False)
    if name == "t.xpt":
        pyreadstat.write_xport(table, name, file_format_version=5)
    else:
        labels = {"site": {1.0: "Århus", 2.0: "Zürich", 3.0: "Köln"}}
        codes = table["site"].map({label: code for code, label in labels["site"].items()})
        pyreadstat.write_sav(table.assign(site=codes), name, variable_value_labels=labels)
    options = "--target", "smokes", "--store", "s"
    assert run(*LOGISTIC, name, *options)[:2] == run(*LOGISTIC, "t.csv", *options)[:2]
    assert dst.open_predictions("s")["classes"].values.tolist() == [0, 1]


def test_blank_text_in_the_last_row_of_a_sas_file_is_no_padding(run):
    pyreadstat = pytest.importorskip("pyreadstat")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(61, 3)), columns=["y", "a", "b"])
    table["reason"] = np.where(np.arange(61) % 3 == 1, "Adverse event, serious", "")
    pyreadstat.write_xport(table, "t.xpt", file_format_version=5)
    run("audit", "t.xpt", "--target", "y", "--model", "ridge", "--n-bootstrap", "2", "--store", "s")
    assert dst.open_predictions("s")["outcome"].values == pytest.approx(table["y"].to_numpy())


def test_a_users_model_gets_parquet_categories_as_declared(run, table, tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    levels = pd.CategoricalDtype(["Zürich", "Århus", "Köln"], ordered=True)
    table = table.astype({"site": levels})
    table.to_parquet("t.parquet")
    model = "lightgbm.LGBMRegressor(n_estimators=5, min_child_samples=3, verbose=-1)"
    (tmp_path / "own.py").write_text(f"import lightgbm\nmodel = {model}")
    assert run(*AUDIT, "t.parquet", "--model", "own.py:model", "--store", "s")[0] == 0
    X = table.drop(columns="größe")
    expected = eval(model, {"lightgbm": lightgbm}).fit(X, table["größe"]).predict(X)
    np.testing.assert_allclose(dst.open_predictions("s")["original"], expected)


def test_a_store_that_began_with_categories_as_text_resumes(run, table, tmp_path):
    table.astype({"site": "category"}).to_parquet("t.parquet")
    (tmp_path / "own.py").write_text("from sklearn.dummy import DummyRegressor as model")
    command = *AUDIT, "--model", "own.py:model", "--store", "s"
    assert run(*command, "clean.csv")[0] == 0
    assert run(*command, "t.parquet", "--n-bootstrap", 7)[0] == 0
