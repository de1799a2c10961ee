"""The numbers of docs/results.md on the record certificates."""

from published_tables import DATASETS, find, table
from published_ties import Up, phrase, row


def record(name):
    return find(f"vae_record/{name}.csv")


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


def ties():
    parts = the_records, the_other_losses, the_ablation
    return [tie for part in parts for tie in part()]
