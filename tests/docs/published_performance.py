"""The numbers of docs/performance.md, tied to the benchmarks' table."""

from functools import cache

from published_tables import bench
from published_ties import Page, Up, phrase, row


def the_sweeps():
    peers = {
        "PyMC NUTS": ("mcmc against PyMC NUTS", 50),
        "nutpie": ("mcmc against nutpie", 5),
        "PyMC's SMC": ("smc against PyMC SMC", 20),
        "ADVI": ("vi-full against PyMC full-rank ADVI, 3000 steps", 100),
    }
    for peer, (name, target) in peers.items():
        columns = {
            "Time for a fit": bench(name, "our time for a fit")[0],
            "Its time": bench(name, "the peer's")[0],
            "Speed-up": bench(name, f"speed-up (target {target}x)"),
            "Target": target,
        }
        yield row({"Peer": peer}, columns)
    nuts, nutpie, smc, advi = (name for name, _ in peers.values())
    tuned = (bench(name, "with the peer's tuning counted")[0] for name in (nuts, nutpie))
    yield phrase("{}× over NUTS and {}× over nutpie", *tuned)
    risks = [bench(name, "excess risk on 12 data sets") for name in (nuts, nutpie, smc)]
    yield phrase("agree within {}%", Up(max(100 * abs(a / b - 1) for a, b in risks)))
    yield phrase("{} for our `smc` and {} for", *bench(smc, "rms error of log Z, by a long run"))
    yield phrase("within {} nats", Up(max(bench(advi, "the peer's objective, less ours"))))

    time, memory = "time, over the usual (linear: 10x)", "peak memory (limit 2 GB)"
    for label, case, figure in (
        ("Ten times n", "10,000 with 256", time),
        ("Ten times the data sets", "1,000 with 2,560", time),
        ("memory at n = 10⁶", "1,000,000 with 4", memory),
        ("memory at 10,000 data sets", "1,000 with 10,000", memory),
    ):
        yield row(label, {"Result": bench(f"mcmc at n = {case} replicates", figure)})


def the_training_steps():
    for step, objective in {"PAC-Bayes": "quadratic", "β-VAE": "beta-vae"}.items():
        for threads in ("1 thread", "2 threads"):
            name = f"{objective} step: compiled engine, bfloat16, cpu ({threads})"
            columns = {
                "Plain": bench(name, "plain PyTorch step")[0],
                "Compiled over fast": bench(name, "compiled engine: over fast"),
            }
            engines = ("compiled engine", "compiled engine in float32", "fast engine")
            for kind in (*engines, "autograd engine", "own modules"):
                figures = [bench(name, f"{kind}: {each}")[0] for each in ("step", "over plain")]
                columns[kind.replace(" engine", "").replace(" in", ",").capitalize()] = figures
            yield row({"Step": step, "Threads": threads[0]}, columns)
    name = "quadratic step of the authors: compiled engine, bfloat16, cpu (2 threads)"
    yield phrase("takes {} ms. That", bench(name, "our step, for each model")[0])
    yield phrase("{}× faster than plain", bench(name, "speed-up over plain, one by one")[0])


def the_hard_posteriors():
    one = "one hierarchy, mcmc against PyMC NUTS"
    nuts, nutpie = (f"a sweep of hierarchies, mcmc against {x}" for x in ("PyMC NUTS", "nutpie"))
    small, size = "vi-diagonal against Adam, p = 31, n = 500", "p = 10,081, n = 100,000"
    large, sweep = f"vi-stochastic against Adam, {size}", ("our time for a fit", "the peer's")
    for label, name, (ours, theirs), target in (
        ("One hierarchy", one, ("our time", "PyMC's time"), "1x"),
        ("A sweep of hierarchies", nuts, sweep, "20x"),
        ("The same sweep", nutpie, sweep, "1x"),
        ("A small network", small, ("our time", "Adam's, for 5,000 steps"), "above 1x"),
        ("a large network", large, ("our step", "plain PyTorch's"), None),
    ):
        columns = {"Ours": bench(name, ours)[0], "Its time": bench(name, theirs)[0]}
        ratio = {"Speed-up": bench(name, f"speed-up (target {target})")} if target else {}
        yield row({"Work": label}, columns | ratio)
    yield phrase("has {}× PyMC's ESS", bench(one, "in effective draws (target 3x)")[0])
    yield phrase("within {} sds", Up(bench(one, "our worst errors, in sds")[0]))
    yield phrase("negative ELBO of {}.", bench(small, "our objective")[0])
    yield phrase("reaches {} after", bench(small, "Adam's objective")[0])
    peak = bench(f"memory of vi-stochastic, {size}", "peak, with imports (target 2 GB)")
    yield phrase("peaks at {} GB", *peak)
    gpc = "gpc against five PyMC fits"
    yield phrase("takes {} s on a median", bench(gpc, "our time")[0])
    yield phrase("target, take {} s", bench(gpc, "PyMC's time for five fits")[0])


def the_scoring():
    for network in ("mlp", "conv"):
        for likelihood in ("Bernoulli", "Discretised logistic"):
            name = f"nll at K = 500: {network}, {likelihood.lower().replace(' ', '-')}"
            columns = {
                "For each image": bench(name, "scoring, for each image")[0],
                "Over the bare passes": bench(name, "our time over theirs (target 1.3x)"),
            }
            yield row({"Network": network, "Likelihood": likelihood}, columns)
    sizes = "10 images, K = 500", "10 images, K = 50,000", "1,000 images, K = 500"
    least, draws, images = (bench("nll: the process's peak memory", size)[0] for size in sizes)
    yield phrase("peaks at {} MiB", least)
    yield phrase("takes {}, and with a hundred times the images {}.", draws, images)


@cache
def performance():
    return Page(
        [*the_sweeps(), *the_hard_posteriors(), *the_training_steps(), *the_scoring()],
        given=[
            *("AVX-512", "Zen 3", "Python 3.11", "256 data sets", "0-1 problem", "(ESS) of 400"),
            *("680 `draws` and `smc` 600", "first 12 data sets (3 for ADVI)", "of 50 steps"),
            *("The target is 2×", "3× for a PAC-Bayes", "Zen 4", "3× the ESS", "| 20× |\n| The"),
            *("At most 1.5× the time, in 2 GB", "5,000 steps", "The target is 1.3×", "K = 500"),
        ],
        no_cell=["given 41× to 51×"],
    )
