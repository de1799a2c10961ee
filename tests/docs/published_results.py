"""The numbers of docs/results.md, tied to the studies' tables."""

import math
from functools import cache

import pandas as pd
from published_tables import DATASETS, RESULTS, find, select, table
from published_ties import Page, Up, phrase, row


def record(name):
    return find(f"vae_record/{name}.csv")


def paper(dataset, part, model, bound="kl"):
    """A model of the paper's experiment, with its `test` loss and `gap` without weight noise."""
    found = find(f"vae_paper/{dataset}/{part}.csv", row="model", model=model, bound=bound)
    test = found.unperturbed_test_nats
    return pd.Series({**found, "test": test, "gap": test - found.unperturbed_train_nats})


def certificate(model):
    return "vacuous" if model.certificate_nats >= model.loss_range else Up(model.certificate_nats)


def headline(model):
    return {
        "Certificate": certificate(model),
        "Test loss": model.test_nats,
        "Constant decoder": model.constant_decoder_nats,
    }


def other_record(part, loss):
    return find(f"vae_losses/{part}.csv", loss=loss)


def in_unit(model, unit):
    certified, bound_set, test = (
        model[f"{x}_{unit}"] for x in ("certificate", "empirical", "test")
    )
    return {"Certificate": Up(certified), "Loss on the bound set": bound_set, "Test loss": test}


OTHER_RECORDS = {
    ("mnist-nll", "nll"): "nats",
    ("mnist-reconstruction", "reconstruction"): "nats",
    ("omniglot-nll", "nll"): "nats",
    ("fashion", "nll"): "bits_per_dim",
    ("fashion", "squared-error"): "mse",
}


def the_records():
    mnist, omniglot, baseline = record("mnist"), record("omniglot"), record("baseline")
    for label, model in zip(DATASETS, (mnist, omniglot), strict=True):
        rest = {"Loss on the bound set": model.empirical_nats, "Rate": model.rate_nats}
        yield row(label, headline(model) | rest | {"n": model.n, "Steps": model.steps})
    shares = 100 * mnist.prior_fraction, 100 * omniglot.prior_fraction
    yield phrase("{}% of MNIST and {}% of Omniglot", *shares)
    yield phrase("Its test loss is {}.", baseline.test_nats)
    yield phrase("The record's is {} nat higher", mnist.test_nats - baseline.test_nats)


def the_other_losses():
    for (part, loss), unit in OTHER_RECORDS.items():
        model = other_record(part, loss)
        place = {"Part": f"`{part}`", "Loss": f"`{loss}`"}
        yield row(place, in_unit(model, unit) | {"Rate": model.rate_nats})
        if loss != "squared-error":
            sizes = {"β": model.beta, "Steps": model.steps, "Batch": model.batch_size, "n": model.n}
            draws = model.importance_samples if loss == "nll" else []
            yield row(f"`{part}`", sizes | {"K": draws})
    nll, reconstruction, omniglot, fashion, error = (other_record(*key) for key in OTHER_RECORDS)
    yield phrase("bound adds {} nats. Training", nll.sampling_nats)
    yield phrase("adds only {} nats", reconstruction.sampling_nats)
    yield phrase("is {} nats above its test", omniglot.certificate_nats - omniglot.test_nats)
    easier = omniglot.empirical_nats - omniglot.test_nats
    yield phrase("accounts for {}. The other {} is", omniglot.sampling_nats, easier)
    yield phrase("a standard error of {}", omniglot.test_se_nats)
    bits = fashion.certificate_bits_per_dim - fashion.test_bits_per_dim
    share = 100 * (error.certificate_mse / error.test_mse - 1)
    yield phrase("are {} bits per dimension and {}% above", bits, share)
    yield phrase("a PSNR of at least {} dB", int(10 * error.certificate_psnr) / 10)
    sweep = table("vae_losses/rate-distortion.csv")
    yield phrase("values of β, for {} steps each", sweep.steps.max())
    least = (sweep.rate_nats + sweep.certificate_nats).min()
    yield phrase("least sum is {} nats", least)


def the_ablation():
    labels = {
        "the paper's recipe": "The paper's recipe",
        "bound: product": "**Bound:**",
        "posterior: none": "No posterior",
        "split: 50,000 for the prior": "**Split:** 50,000",
        "prior: smaller sigma": "**Prior:**",
        "prior: no dropout, the record's optimiser": "No dropout",
        "prior: clamped-normal start": "clamped-normal",
        "prior: shifts": "Shifts",
        "prior: convolutional": "convolutional",
    }
    models = [find("vae_record/ablation.csv", model=name) for name in labels]
    for label, model in zip(labels.values(), models, strict=True):
        yield row(label, {"Certificate": certificate(model), "Test loss": model.test_nats})
    yield phrase("Each prior gets {} steps", models[0].prior_steps)
    yield phrase("{} posterior steps", models[0].posterior_steps)
    first, product, _, split, *_, shifts, conv = (model.certificate_nats for model in models)
    gains = first - product, split - shifts, shifts - record("mnist").certificate_nats
    yield phrase("gains {} nats, the prior {}, and the record's longer training {} more", *gains)
    yield phrase("network gains {} nats", shifts - conv)


def the_grid():
    files = [f"vae_paper/{dataset}/grid.csv" for dataset in DATASETS]
    grid = select(files[0], row="model", bound="kl")
    learnt = grid[grid.prior == "beta-vae"]
    usual, free = learnt[learnt.sigma == 0.01], grid[grid.prior.isin(["zero", "random"])]
    baselines, one = grid[grid.baseline], usual.iloc[0]
    yield phrase("each model had {} steps", grid.steps.max())
    yield phrase("its {} models, for {} steps each", len(grid), grid.steps.max())
    yield row("marginal-KL", {"Number": len(baselines), "Steps": baselines.steps.max()})
    steps = one.prior_steps, one.posterior_steps
    yield row("A β-VAE prior", {"Number": len(usual), "Steps": steps})
    yield row("other pairs of σ", {"Number": len(learnt) - len(usual)})
    yield row("Zero and random", {"Number": len(free), "Steps": free.posterior_steps.max()})
    yield phrase("at β = {}, {}, {}, {} and {} |", *sorted(set(baselines.beta)))

    def extra_gap(file):
        rows = select(file, row="model", bound="kl", prior="beta-vae", attenuation=1e-4)
        gaps = (rows.unperturbed_test_nats - rows.unperturbed_train_nats).groupby(rows.objective)
        return abs(gaps.mean()["quadratic"] - gaps.mean()["two-roots"])

    yield phrase("by under {} nat", Up(max(map(extra_gap, files))))


def the_long_runs():
    def both(part, model):
        return pd.DataFrame([paper(dataset, part, model) for dataset in DATASETS])

    parts = {"β-VAE": ("beta-vae", "β-VAE, β=0.1"), "PAC-Bayes": ("pac-bayes", "two-roots, β=0.1")}
    for data, dataset in zip(("MNIST", "Omniglot"), DATASETS, strict=True):
        for name, part in parts.items():
            model, product = paper(dataset, *part), paper(dataset, *part, bound="product")
            columns = {
                "Test loss": model.test,
                "Training loss": model.unperturbed_train_nats,
                "Gap": model.gap,
                "`kl` certificate": certificate(model),
                "`product` certificate": certificate(product),
            }
            yield row({"Data": data, "Model": name}, columns)

    # Each has MNIST's row, then Omniglot's.
    vae, pac = both(*parts["β-VAE"]), both(*parts["PAC-Bayes"])
    short_vae, short_pac = both("grid", "β-VAE, β=0.1"), both("grid", "two-roots, β=0.1, σ=0.01")
    yield phrase("### At {} steps", pac.steps[0])
    yield phrase("{} steps for a prior", pac.prior_steps[0])
    yield phrase("Its gap is {} times", vae.gap[0] / short_vae.gap[0])
    yield phrase("longer training gains {} nats", short_vae.test[1] - vae.test[1])
    yield phrase("within a KL of {}", Up(pac.stochastic_kl.max()))
    yield phrase("{} nats lower on MNIST and {} on Omniglot", *(pac.test - short_pac.test))
    yield phrase("{}% and {}% above", *(100 * (short_pac.test / short_vae.test - 1)))
    yield phrase("{} against the β-VAE's {} on MNIST", short_pac.gap[0], short_vae.gap[0])
    yield phrase("{} against {} on Omniglot", short_pac.gap[1], short_vae.gap[1])
    own_half = 2 * pac.train_nats - pac.empirical_nats
    yield phrase("gap is {} on MNIST and {} on Omniglot", *(pac.test_nats - own_half))
    yield phrase("draw has {} and {}", *(vae.test_nats - vae.train_nats))


def core_of(dataset):
    return f"vae_questions/budget-0.04/{dataset}/core-authors-same-steps"


def core_figures(dataset):
    """What the manual quotes from one data set's core."""
    models = select(f"{core_of(dataset)}/grid.csv", row="model", bound="kl")
    test = models.sampled_test_nats
    models = models.assign(test=test, gap=test - models.sampled_train_nats)
    learnt = models[models.prior == "beta-vae"]
    certified = learnt.query("attenuation == 1 and dropout > 0").set_index("beta")
    quadratic, mcallester = (
        learnt[(learnt.attenuation < 1) & (learnt.objective == name)].set_index("beta")
        for name in ("quadratic", "mcallester")
    )
    best = models.groupby("prior").test.min()
    return {
        "models": len(models),
        "prior_steps": learnt.prior_steps.max(),
        "posterior_steps": learnt.posterior_steps.max(),
        "sampled": certified.test.min(),
        "noiseless": certified.unperturbed_test_nats[certified.test.idxmin()],
        "baseline": models[models.baseline].unperturbed_test_nats.min(),
        "short": 100 * (1 - quadratic.certificate_nats / quadratic.loss_range).max(),
        "gain": (mcallester.test - quadratic.test).mean(),
        "wider": (quadratic.gap - mcallester.gap).mean(),
        "miss": certified.gap[3] - certified.gap[0.1],
        "learnt": best["beta-vae"],
    } | dict(best[["zero", "random"]])


def the_core():
    core = pd.DataFrame(map(core_figures, DATASETS))
    yield phrase("trains the {} models", core.models[0])
    yield phrase("{} for a prior, then {} for", core.prior_steps[0], core.posterior_steps[0])
    yield phrase("has {} and {} under sampled weights", *core.sampled)
    yield phrase("{} and {} without noise", *core.noiseless)
    yield phrase("against the β-VAE's {} and {}.", *core.baseline)
    yield phrase("come within {}% and {}% of it", *map(Up, core.short))
    yield phrase("it gains {} and {} nats", *core.gain)
    yield phrase("by {} and {} on average", *core.wider)
    yield phrase("with {} and {}, it beats", *core.random)
    yield phrase("learnt prior's {} and {}.", *core.learnt)
    yield phrase("still fails, at {} and {}.", *core.zero)
    yield phrase("misses that, by {} nat", core.miss[0])


def the_ladder():
    rungs = table("vae_questions/budget-0.02/binarized-mnist/ladder.csv")
    headings = ["β-VAE", "Figure 1", "Attenuated", "Zero prior"]
    for change, models in rungs.groupby("change", sort=False):
        label = change if change in ("tanh", "σ = 0.03 and δ = 0.025") else change[1:]
        yield row(label, dict(zip(headings, models.unperturbed_test_nats, strict=True)))
    sampled = models.unperturbed_test_nats.where(models.baseline, models.sampled_test_nats)
    yield row("sampled weights", dict(zip(headings, sampled, strict=True)))
    yield phrase("starts with {} steps", rungs.steps[0])
    yield phrase("a further {} nats", (sampled - models.unperturbed_test_nats).iloc[1])
    *_, short, long, each = map(Up, rungs[rungs.kind == "attenuated"].certificate_nats)
    yield phrase("from {} to {}, of a possible {}.", short, long, rungs.loss_range[0])
    yield phrase("back to {},", each)
    zero = rungs[rungs.prior == "zero"].set_index("change").sampled_test_nats
    yield phrase("prior's loss by {}%", -100 * zero.pct_change().filter(like="whole KL").item())


MATCH = "vae_questions/budget-1/binarized-mnist/match-authors.csv"


def the_authors_baseline():
    best, last = (find(MATCH, name=f"β-VAE, {x} checkpoint", bound="kl") for x in ("best", "last"))
    for label, model in ("Best", best), ("Last", last):
        columns = {"Steps": model.steps, "Training loss": model.unperturbed_train_nats}
        yield row({"Checkpoint": label}, columns | {"Test loss": model.unperturbed_test_nats})
    yield phrase("costs it {} nats", last.unperturbed_test_nats - best.unperturbed_test_nats)


def dropout_of(dataset):
    return f"vae_questions/budget-1/{dataset}/dropout-authors-short"


def dropout_models(dataset):
    """By β and dropout, each model with the `rise` of its prior's test curve."""
    models = select(f"{dropout_of(dataset)}.csv", row="model", bound="kl")
    smooth = table(f"{dropout_of(dataset)}-curves.csv").rolling(5).mean()
    rises = smooth.iloc[-1] - smooth.min()
    names = [f"beta {each.beta:g}, dropout {each.dropout:g}" for each in models.itertuples()]
    return models.assign(rise=rises[names].to_numpy()).set_index(["beta", "dropout"])


def gains_from_dropout(models):
    """By β, under sampled weights and without noise."""
    tests = (models[f"{weights}_test_nats"].unstack() for weights in ("sampled", "unperturbed"))
    return (test[0] - test[0.3] for test in tests)


def the_full_priors():
    mnist, omniglot = map(dropout_models, DATASETS)
    for name, models in ("MNIST", mnist), ("Omniglot", omniglot):
        for (beta, rate), model in models.iterrows():
            label = {"Data": name, "β": f" {beta:g} ", "Dropout": f" {rate:g} "}
            columns = {
                "Rise": model.rise,
                "Training loss": model.unperturbed_train_nats,
                "Test loss": model.unperturbed_test_nats,
                "Test loss, sampled": model.sampled_test_nats,
                "`kl` certificate": Up(model.certificate_nats),
            }
            yield row(label, columns)
    yield phrase("its full {} steps", mnist.prior_steps.min())
    yield phrase("posterior has {} of", mnist.posterior_steps.min())
    sampled, noiseless = gains_from_dropout(omniglot)
    yield phrase("does gain {} nats", sampled[0.03])
    yield phrase("that noise it costs {}.", -noiseless[0.03])
    sampled, noiseless = gains_from_dropout(mnist)
    yield phrase("and gains {} nats under", sampled[0.03])
    yield phrase("noise it gains {}. At the largest β it costs {}", noiseless[0.03], -noiseless[3])
    best = mnist.unperturbed_test_nats.min()
    baseline = find(MATCH, name="β-VAE, best checkpoint", bound="kl").unperturbed_test_nats
    yield phrase("The best has {}. That", best)
    yield phrase("is {}% above its best", 100 * (best / baseline - 1))
    curve = table(f"{dropout_of('binarized-mnist')}-curves.csv").set_index("step")
    prior = curve["beta 0.03, dropout 0"]
    yield phrase("reaches {} after {} steps", prior.min(), prior.idxmin())
    lowest = table(MATCH.replace("match", "baseline-curve")).monitor_loss.min()
    yield phrase("baseline's lowest is {}.", lowest)


def the_theory():
    runs = {file.parent.name: find(file) for file in RESULTS.glob("*/run.csv")}
    runs = {name: runs[name] for name in table("theory.csv").study.unique()[:8]}
    for name in runs:
        yield row(f"`{name}`", {"Seconds": runs[name].task_seconds})
    others = sum(run.unconverged for name, run in runs.items() if name != "divergences")
    unconverged = runs["divergences"].unconverged, others
    yield phrase("{} unconverged fits; the other studies have {}", *unconverged)
    sizes = table("gibbs-rates/summary.csv").query("lam == 'n^-0.75'")
    short = sizes[sizes.part == "massart"]
    yield phrase("λn is at most {}", Up((short.lam_value * short.n).max()))
    yield phrase("n up to {} million", sizes.n.max() / 1e6)
    exponent = find("theory.csv", case="tsybakov exact, λ = n^(-1/6)")
    yield phrase("exponent is {}, against", exponent.measured)
    d = find("theory.csv", case="classifier, p = 3")
    error = (d.high - d.measured) / 1.96
    yield phrase("d is {} standard errors", (d.measured - float(d.predicted)) / error)


def the_localisation():
    parts = {"κ = 1": "massart", "κ = 2": "tsybakov", "Welsch regression": "regression"}
    for label, part in parts.items():
        columns = {"The risk's exponent": find("localisation/rates.csv", part=part).exponent}
        for name in ("oracle", "Bernstein", "localised"):
            own = find("localisation/verdicts.csv", part=part, bound_name=name)
            columns[name.capitalize()] = own.bound_exponent, own.bound_ratio
        yield row({"Problem": label}, columns)


CHOSEN = {"1": "λ = 1", "gpc": "`gpc`", "information": "`information`"}
BUDGETS = {
    "one-row": ("one", "constant", "log n"),
    "root-batch": ("√n", "constant", "log n"),
    "all-rows": ("all", "constant", "log n"),
    "root-batch-small-steps": ("√n", "∝ 1/√n", "√n log n"),
    "one-row-tiny-steps": ("one", "∝ 1/n", "n log n"),
    "too-few-steps": ("all", "∝ 1/n", "log n"),
}


def the_chosen_lambda():
    def cell(lam, n, metric):
        return find("choosing-lambda/summary.csv", lam=lam, n=n, metric=metric)

    for lam, label in CHOSEN.items():
        for n in (100, 400):
            columns = {
                "Median λ": cell(lam, n, "coverage").lam_value,
                "Coverage of 95% intervals": 100 * cell(lam, n, "coverage")["mean"],
                "Joint coverage": 100 * cell(lam, n, "joint_coverage")["mean"],
                "Mean length": cell(lam, n, "interval_length")["mean"],
            }
            yield row({"Rule": label, "n": str(n)}, columns)
    yield phrase("to {} data sets at each n", cell("gpc", 400, "coverage").replicates)
    yield phrase("The calibrated λ is {}.", (2 * math.pi) ** -0.5)
    bayes = (cell("1", n, "excess_risk")["mean"] for n in (2, 16))
    yield phrase("from {} at n = 2 to {} at n = 16", *bayes)
    safe = (cell("safebayes", n, "excess_risk")["mean"] for n in (2, 4, 16))
    yield phrase("from {} to {} at n = 4, which is within its error, and falls to {} at", *safe)
    short = find("theory.csv", study="choosing-lambda", verdict="disagrees")
    yield phrase("are {}% too short", 100 * (1 - short.measured / float(short.predicted)))


def the_gradient_steps():
    for part, (batch, size, steps) in BUDGETS.items():
        found = select("gradient-steps/rates.csv", part=part, method="langevin").set_index("lam")
        columns = {"λ = 1": found.exponent["1"], "λ = n^−1/2": found.exponent["n^-0.5"]}
        yield row({"Batch B": batch, "Step size η": size, "Steps": steps}, columns)
    failures = select("gradient-steps/statements.csv", statement="One δ certifies every step")
    yield phrase("On {}% of the data sets", Up(5 * failures.measured.max()))  # in units of δ
    ends = (find("gradient-steps/statements.csv", case=f"Gaussian VI, step {k}") for k in (1, 256))
    yield phrase("from {}% of its certificate to {}%", *(100 * end.measured for end in ends))


def the_wide_models():
    linear = select("overparameterised/summary.csv", lam=1, gamma=2).set_index("method")["mean"]
    yield phrase("{} against the posterior's {} at", linear["vi-diagonal"], linear["exact"])
    fits = table("overparameterised/network.csv").set_index(["method", "width"])
    names = "importance sampling", "vi-stochastic", "langevin"
    exact, vi, langevin = (fits.loc[name] for name in names)
    yield phrase("on {} data sets.", vi.replicates[1])
    ends = exact["mean"][1], 1, exact["mean"][64], 64
    yield phrase("risk is {} at width {} and {} at width {}", *ends)
    yield phrase("stays at {}.", Up(exact.bound.max()))
    yield phrase("rises from {} to {}. Its", vi["mean"][1], vi["mean"][64])
    vacuous = vi.index[vi.bound >= vi.prior.mean()][0]
    yield phrase("excess risk, {}, by width {}.", vi.prior.mean(), vacuous)
    yield phrase("since {} of the {} fits", vi.failed.sum(), vi.replicates.sum())
    counts = langevin.replicates.sum(), langevin.failed.sum()
    yield phrase("with {} at width {}. Of its {} fits, {} did", langevin["mean"][64], 64, *counts)


def the_optima():
    optima = select("each-minimiser/optima.csv", n=16384)
    yield phrase("each of {} data sets. At", optima.data_sets.max())
    for each in optima.itertuples():
        columns = {"Share of the starts": 100 * each.share, "Excess risk": each.excess_risk}
        columns |= {"Risk": each.risk, "Certificate": Up(each.certificate)}
        yield row(each.optimum.capitalize(), columns)
    yield phrase(
        "factors of {} and {}:",
        *select("theory.csv", study="each-minimiser", verdict="violated").measured,
    )


@cache
def results():
    return Page(
        [
            *(*the_records(), *the_other_losses(), *the_ablation(), *the_grid()),
            *(*the_long_runs(), *the_ladder(), *the_authors_baseline(), *the_theory()),
            *(*the_core(), *the_localisation(), *the_wide_models(), *the_optima()),
            *(*the_chosen_lambda(), *the_gradient_steps(), *the_full_priors()),
        ],
        given=[
            *("Zen 3", "2.6 GHz", "the paper's 500,000", "dropout 0.3", "within 1% of the largest"),
            *("2 × (training loss)", "95% intervals", "correlated at 0.5", "α/((1 − α)n)"),
            *("exponent is 1/4", "against 2/3", "1/(κλn), of exponent 5/6", "p − 1"),
            *(
                "by over 5%",
                "within 5% of the best",
                "from 100 starts",
                "λ = n^−1/2",
                "posterior's to 4%",
                "0.03, 0.1 and 3;",
            ),
            *("Zen 4", "2.1 GHz", "slope −1", "At most 88", "At most 32", "at most 112"),
            *("Within 2 nats", "Within 0.05", "Within 10%", "of its 600,000", "over 1 nat"),
        ],
        no_cell=[
            *("30 and 15 minutes", "(6 minutes)", "(15 minutes)", "(16 minutes)"),
            *("about 90 minutes", "38 minutes", "110 minutes", "75 minutes", "about 80 minutes"),
            *("about 3 minutes", "about 2 minutes", "about 10 minutes", "about 100 minutes"),
            *("| 39 min |", "| 25 min |", "| 3 min |", "| 4 min |", "(4 minutes)"),
            *("certified 88.14", "K = 16, and 34.11", "gave 31.37"),
        ],
    )
