"""How the benchmarks print their figures."""

import statistics

SHOWN = []  # (benchmark, figure, value)


def spread(values, unit):
    digits = 2 if statistics.median(values) < 10 else 1
    median, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{median}{unit} ({low} to {high})"


def show(benchmark, capsys, title, rounds, figures):
    benchmark.extra_info.update(figures)
    SHOWN.extend((title, *pair) for pair in figures.items())
    with capsys.disabled():
        print(f"\n{title}" + (f"; median (range) of {rounds} rounds" if rounds > 1 else ""))
        for name, figure in figures.items():
            print(f"  {name:<39} {figure}")
