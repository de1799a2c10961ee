"""The numbers of docs/results.md on the paper's experiment."""

import pandas as pd
from published_records import certificate
from published_tables import DATASETS, find, select, table
from published_ties import Up, phrase, row


def paper(dataset, part, model, bound="kl"):
    """A model of the paper's experiment, with its `test` loss and `gap` without weight noise."""
    found = find(f"vae_paper/{dataset}/{part}.csv", row="model", model=model, bound=bound)
    test = found.unperturbed_test_nats
    return pd.Series({**found, "test": test, "gap": test - found.unperturbed_train_nats})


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


FULL_MNIST = "vae_questions/budget-1/binarized-mnist"
MATCH = f"{FULL_MNIST}/match-authors.csv"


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
    lowest = table(f"{FULL_MNIST}/baseline-curve-authors.csv").monitor_loss.min()
    yield phrase("baseline's lowest is {}.", lowest)


def ties():
    parts = the_grid, the_long_runs, the_core, the_ladder, the_authors_baseline, the_full_priors
    return [tie for part in parts for tie in part()]
