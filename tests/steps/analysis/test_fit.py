"""`stepstone fit`, on tables with a known law and on published ones."""

import csv
import itertools
import json

import numpy as np
import pytest

from steps.command import main
from steps.studies.scaling.law import Law, Run, fit_law
from steps.studies.scaling.speedup import log_speedup
from tests.support.shared_data import shared_file

LAW = Law(E=1.7, A=400, B=410, alpha=0.34, beta=0.28)
SIZES = list(itertools.product([10**7, 4 * 10**7, 2 * 10**8, 10**9], [10**9, 5 * 10**9, 3 * 10**10]))


@pytest.fixture
def fit(capsys):
    def fit(*arguments, status=0):
        found, shown = main(["fit", *map(str, arguments), "--json"]), capsys.readouterr()
        assert found == status, shown.err
        return shown.err if status else json.loads(shown.out)

    return fit


def table(folder, text):
    (folder / "runs.csv").write_bytes(text.encode())
    return folder / "runs.csv"


def published(name):
    return list(csv.DictReader(shared_file(f"scaling/{name}").read_text().splitlines()))


def test_a_known_law_is_found_in_spite_of_a_bad_run(fit, tmp_path):
    rows = [f"{n},{d},{LAW.loss_at(n, d)}" for n, d in SIZES] + ["1e8,1e10,9.0"]
    found = fit(table(tmp_path, "\n".join(["parameters,tokens,loss", *rows])), "--predict", 7e9, 1e12)
    assert [found[name] for name in Law._fields] == pytest.approx(LAW, rel=0.05)
    assert found["predictions"]["run 1"]["loss"] == pytest.approx(LAW.loss_at(7e9, 1e12), rel=2e-3)
    assert all(low <= found[name] <= high for name, (low, high) in found["intervals"].items())
    (warning,) = found["warnings"]
    assert "a loss of 9 by" in warning


@pytest.mark.slow
def test_the_interval_of_a_prediction_usually_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(12):
        runs = [Run(n, d, LAW.loss_at(n, d) * random.lognormal(0, 0.004)) for n, d in SIZES * 2]
        low, high = fit_law(runs).interval(lambda law: law.loss_at(7e9, 1e11))
        covered += low < LAW.loss_at(7e9, 1e11) < high
        assert high / low < 1.08
    assert covered >= 10


@pytest.mark.parametrize(
    "text",
    [
        "flops,parameters,loss\n1e17,1000000,3.5\n1e17,2000000,3.25\n1e17,4000000,3.5",
        '\ufeffNote, FLOPs ,Parameters,Loss\r\n"a, b",1E+17,"1,000,000",3.5\r\n,,,\r\n,1E+17,"2,000,000",3.25\r\n,1E+17,"4,000,000",3.5\r\n',
        "sep=;\nflops;parameters;loss\n1,00E+17;1.000.000;3,5\n1,00E+17;2.000.000;3,25\n1,00E+17;4.000.000;3,5\n",
        "flops\tparameters\tloss\t\n1e17\t1 000 000\t3.5\t\n1e17\t2 000 000\t3.25\t\n1e17\t4 000 000\t3.5\t\n",
    ],
)
def test_a_spreadsheets_export_reads_like_a_clean_table(fit, tmp_path, text):
    (budget,) = fit(table(tmp_path, text), "--isoflop")["budgets"]
    assert (budget["flops"], budget["sizes"]) == (1e17, [[1e6, 3.5], [2e6, 3.25], [4e6, 3.5]])
    assert budget["parameters"] == pytest.approx(2e6, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parameter,tokens,loss\n1,2,3", "needs a column 'parameters'"),
        ("parameters,tokens,loss\n1,2,3\n4,5,nan", "line 3: loss must be a positive number"),
        ("parameters,tokens,loss\n1,000,2,3", "more cells than columns"),
        ("parameters,tokens,loss\n1,2,3\n4,5,6", "5 unknowns, and the runs have only 2"),
        ("My runs\nparameters,tokens,loss\n1,2,3", "delete any title"),
        ("", "it is empty"),
        ("name,parameters,tokens,loss\na,1,2,3\nTotal,1,2,3", "line 3: a row called 'Total'"),
        ('parameters,tokens,loss,note\n1,2,3,ok\n4,5,6,"best\n7,8,9,ok', "line 3: this is not CSV"),
        ('parameters,tokens,loss,note\n1,2,3,"best\n4,5,6,ok\n7,8,9,"fine"', "line 2: this is not CSV"),
        ('parameters,tokens,loss,note\n1,2,3,"best\n4,5,6,worst"\n7,8,9,ok', "line 2: this is not CSV"),
        ('note,parameters,tokens,loss\n"best,1,2,3\nworst",4,5,6', "line 2: this is not CSV"),
        ('parameters,tokens,loss,note\n1,2,x,"two\nlines"', "line 2: loss must be"),
        ("parameters,tokens,loss,seed\n1,2,3,1\n4,6,2", "line 3: there are fewer cells"),
        ("parameters,tokens,loss\n1,20 30,3", "line 2: tokens must be"),
    ],
)
def test_a_table_that_cannot_be_fitted(fit, tmp_path, text, message):
    assert message in fit(table(tmp_path, text), status=2)


def test_no_row_is_lost_to_its_spelling_and_a_rounding_error_is_no_new_size(fit, tmp_path):
    rows = [
        "3e7,3.6,1e-3,a",
        '110000000,3.5,0.001,"a" ',
        "110000000.00000001,3.4,0.0010,a",
        "3e8,3.6,.001,A",
        "9e9,1,2,a",
    ]
    file = table(tmp_path, "\n".join(["flops,parameters,loss,rate,data", *(f"1e18,{row}" for row in rows)]))
    (budget,) = fit(file, "--isoflop", "--where", "rate=0.001")["budgets"]
    assert budget["sizes"] == [[3e7, 3.6], [1.1e8, 3.45], [3e8, 3.6]]
    assert "line 5: only its capitals" in fit(file, "--isoflop", "--where", "data=a", status=2)


def test_an_optimum_at_an_edge_is_left_out_of_the_exponent(fit, tmp_path):
    best = {1e16: 2e6, 1e18: 2e7, 1e20: 1e12}
    rows = [f"{c},{n},{3 + np.log(n / size) ** 2 / 99}" for c, size in best.items() for n in np.geomspace(1e5, 1e9, 17)]
    found = fit(table(tmp_path, "\n".join(["flops,parameters,loss", *rows])), "--isoflop")
    assert [each["at_edge"] for each in found["budgets"]] == [None, None, "largest"]
    assert found["exponent"] == pytest.approx(0.5, abs=0.01)


def test_porians_five_exponents(fit):
    expected = {row["experiment"]: float(row["authors_exponent"]) for row in published("porian.csv")}
    file = shared_file("scaling/porian.csv")
    found = {name: fit(file, "--isoflop", "--where", f"experiment={name}")["exponent"] for name in expected}
    assert len(found) == 5
    assert found == pytest.approx(expected, abs=0.015)
    assert "choose one with --where" in fit(file, "--isoflop")["warnings"][-1]


def test_gadres_two_large_runs_from_their_five_small_ones():
    runs = {
        (row["model"], round(int(row["tokens"]) / int(row["parameters"]))): Run(
            *(float(row[key]) for key in Run._fields)
        )
        for row in published("gadre.csv")
        if row["dataset"] == "rpj"
    }
    small = [run for (model, ratio), run in runs.items() if model.startswith("d=") and ratio == 20]
    law = fit_law([*small, runs["d=96_l=8_h=4", 320]], same_exponent=True).law
    for large in (runs["open_lm_1b", 640], runs["open_lm_7b", 20]):
        assert law.loss_at(large.parameters, large.tokens) == pytest.approx(large.loss, rel=0.0073)


def test_marins_five_speedups():
    rows = published("marin-speedups.csv")
    for row in rows:
        baseline, variant = float(row["baseline_loss"]), float(row["variant_loss"])
        in_flops = np.exp(log_speedup(baseline - 1.6, baseline - variant, 0.0941))
        in_time = in_flops * float(row["variant_tokens_per_s"]) / float(row["baseline_tokens_per_s"])
        assert in_time == pytest.approx(float(row["published_speedup"]), abs=1e-3)
    assert len(rows) == 5
