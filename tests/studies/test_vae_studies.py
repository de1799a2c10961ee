"""The audit's counting, and the rules that judge the paper's findings, each tested both ways."""

import importlib
import io
from pathlib import Path

import pandas as pd
import pytest

from gibbsvi.runs import Execution
from vae_certificates.experiment.grid import read_grid


@pytest.fixture
def study(monkeypatch):
    for folder in ("studies", "scripts"):
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / folder)
    return importlib.import_module


def test_the_audit_runs_and_resumes(study, tmp_path, monkeypatch):
    audit = study("audit_certificates")
    monkeypatch.setattr(audit, "FRESH_IMAGES", 200)
    monkeypatch.setattr(audit, "IMAGES", 200)
    places = {"out": tmp_path / "out", "results": tmp_path, "execution": Execution(jobs=1)}
    with monkeypatch.context() as patch:
        patch.setattr(audit, "draw", lambda *_: None)
        audit.audit(repeats=1, **places)
    summary = audit.audit(repeats=2, **places)
    assert (summary.done, summary.reused) == (1, 1)
    table = pd.read_csv(tmp_path / "audit.csv")
    assert (len(table), set(table["repeats"])) == ((5 * 6 - 1) * 4, {2})


@pytest.mark.parametrize(("failures", "verdict"), [(15, "within δ"), (35, "exceeds δ")])
def test_the_audit_tells_a_bound_that_fails_too_often(study, failures, verdict):
    slack = [-1.0] * failures + [1.0] * (300 - failures)
    trials = pd.DataFrame({"bound": "kl", "delta": 0.05, "slack": slack, "risk": 9, "se": 0.1})
    row = study("audit_certificates").summarise(trials.assign(loss="nll"), 0).iloc[0]
    assert (row["failures"], row["verdict"]) == (failures, verdict)


def imagined(study, budget, as_the_paper_says, part="grid"):
    """The grid's table with invented results, which follow every finding or reverse each one."""
    sign, rows = 1 if as_the_paper_says else -1, []
    for candidate in read_grid(study("vae_paper").settings_of(part, "strokes", budget)).settings:
        s = candidate.in_effect()
        beta, attenuated = s.get("beta", 0.1), s.get("attenuation", 1) < 1
        quadratic = attenuated and s["objective"] == "quadratic"
        free = s.get("prior") in ("zero", "random")
        test = 100 + sign * (5 * beta - 4 * attenuated - quadratic)
        test += sign * (40 * candidate.is_baseline - s.get("dropout", 0) / beta - 30 * free)
        gap = 20 + sign * (9 * candidate.is_baseline + quadratic - beta)
        vacuous = (candidate.is_baseline or attenuated) == as_the_paper_says
        detuned = sum(sigma != 0.01 for sigma in candidate.sigmas)
        rows.append(
            s
            | {"row": "model", "bound": "kl", "status": "done", "baseline": candidate.is_baseline}
            | {"steps": candidate.first_steps + candidate.second_steps, "loss_range": 4000}
            | {"constant_decoder_nats": 200}
            | {"sigma": candidate.sigmas[0] if len(set(candidate.sigmas)) == 1 else None}
            | {"unperturbed_test_nats": test, "unperturbed_train_nats": test - gap}
            | {"certificate_nats": (3990 if vacuous else 150) + sign * detuned}
        )
    return pd.read_csv(io.StringIO(pd.DataFrame(rows).to_csv(index=False)))


@pytest.mark.parametrize(("holds", "verdict"), [(True, "reproduced"), (False, "not reproduced")])
def test_each_finding_can_be_reproduced_and_refuted(study, holds, verdict):
    judge, short = study("vae_findings").judge, "not testable at this budget"
    assert list(judge(imagined(study, 1, holds))["verdict"]) == [verdict] * 9

    grid = imagined(study, 0.04, holds)
    assert list(judge(grid)["verdict"]) == [verdict, short, short, *[verdict] * 4, short, verdict]
    long_runs = pd.concat(imagined(study, 0.04, holds, p) for p in ("beta-vae", "pac-bayes"))
    assert list(judge(grid, long_runs)["verdict"]) == [*[verdict] * 7, short, verdict]


def test_a_short_run_judges_nothing(study):
    verdicts = study("vae_findings").judge(imagined(study, 0.01, True))["verdict"]
    assert set(verdicts) == {"not testable at this budget"}


def test_a_failed_model_voids_the_findings_that_use_it(study):
    table = imagined(study, 1, True)
    table.loc[table.query("prior == 'random'").index[0], "status"] = "failed"
    findings = study("vae_findings").judge(table)
    assert list(findings.query("verdict == 'not testable'").index) == [3, 5]
    assert set(findings.drop([3, 5])["verdict"]) == {"reproduced"}


def test_the_quadratic_objective_must_win_at_every_beta(study):
    table = imagined(study, 1, True)
    losers = table.query("objective == 'quadratic' and beta == 3").index
    table.loc[losers, ["unperturbed_test_nats", "unperturbed_train_nats"]] += 5
    assert study("vae_findings").judge(table)["verdict"][4] == "not reproduced"


def test_the_long_runs_control_differs_only_in_dropout(study):
    judged, control = (
        read_grid(study("vae_paper").settings_of(part, "strokes", 1)).settings[0].in_effect()
        for part in ("pac-bayes", "no-dropout")
    )
    assert judged["dropout"] > 0
    assert control == judged | {"dropout": 0}


def test_the_control_is_shown_beside_the_pair_but_not_judged(study):
    long_runs = study("vae_long_runs")
    tables = {part: imagined(study, 1, True, part) for part in long_runs.LONG_RUNS}
    assert list(long_runs.judged_pair(tables)["dropout"]) == [0, 0.3]
    assert long_runs.judged_pair({part: tables[part] for part in list(tables)[1:]}) is None

    tables["beta-vae"] = tables["beta-vae"].assign(test_nats=150, certificate_nats=4000)
    tables["pac-bayes"] = tables["pac-bayes"].assign(test_nats=99, certificate_nats=120.001)
    tables["no-dropout"]["status"] = "failed"
    shown = long_runs.comparison(tables)[["status", "test", "gap", "kl"]]
    assert shown.to_numpy().tolist() == [
        ["done", "140.50", "28.90", "vacuous"],
        ["done", "97.50", "19.90", "120.01"],
        ["failed", "", "", ""],
    ]


@pytest.mark.parametrize("reading", ["paper", "authors"])
def test_a_close_call_runs_the_models_that_its_finding_judges(study, reading):
    findings, config = study("vae_findings"), study("vae_readings").grid_of(reading, "strokes", 0.5)
    models = read_grid(config).settings
    table = pd.DataFrame(
        s.in_effect()
        | {"baseline": s.is_baseline, "sigma": s.sigmas[0] if len(set(s.sigmas)) == 1 else None}
        for s in models
    )
    for number, finding in enumerate(findings.FINDINGS, start=1):
        judged = findings.in_the_papers_words(table, reading).query(finding.models).index
        chosen = read_grid(study("vae_close_calls").models_for(number, config, reading)).settings
        expected = [vars(models[i]) | {"seed": k, "order": k} for k in range(3) for i in judged]
        assert [vars(s) for s in chosen] == expected != []
