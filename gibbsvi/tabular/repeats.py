"""Copies of rows, told apart from rows that coincide by chance.

A certificate counts each row as an independent draw, so copies make it too small. Yet the rows of
a coarse table coincide by chance, and dropping those would change the population. Two signs tell
copies from chance.

Whole multiples. Chance makes the counts of d distinct rows all multiples of m about once in
m^(d-1) tables. If that is rare enough, the table or one of its classes was stacked m times.

No near misses. Chance that repeats a row also gives rows that nearly match it. Each other row
would have been a match, had the columns in which it differs come out as in this row. The sum of
those chances is a generous estimate of the matches to expect, even where columns are correlated.
By Markov's inequality, its ratio to the matches found is a p-value. Many binary columns leave it
weak, so a table also counts as resampled if repeats are common and most have no row within two
columns. In a resampled table, only plain chance excuses a repeat.
"""

import math

import numpy as np
from scipy import special

RARE = 1e-5  # the chance at which a sign counts
ALLOWANCE = 3.0  # on the expected matches, for cells likelier than their neighbours
CHANCE_SHARE = 0.2  # of the rows taken for copies, at most this share is expected by chance
FEW_NEAR_MISSES, MANY_NEAR_MISSES = 0.25, 10.0  # rows within two columns, for each match
BUDGET = 10**8  # comparisons of values; past it, a sample of the repeated rows is examined
FEWEST_EXAMINED = 16
FEWEST_KINDS, OFTEN = 8, 3.0  # distinct rows, and their mean count, that can raise a doubt
MANY_COPIES, UNLIKELY = 10, 1e-4  # a row's count, and its chance, that raise a doubt by themselves
HIDDEN_SHARE = 0.1  # of the rows: so many copies behind an identifier raise a doubt


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows without any row numbers, which of them each row is, and their counts."""
    rows = np.asarray(rows, dtype=float).reshape(len(rows), -1)
    counters = [j for j in range(rows.shape[1] - 1) if _numbers_the_rows(rows[:, j])]
    rows = np.ascontiguousarray(np.delete(rows, counters, axis=1) + 0.0)  # -0 becomes 0
    _, first, kind, counts = np.unique(
        rows.view(f"V{rows[0].nbytes}")[:, 0], True, return_inverse=True, return_counts=True
    )
    return rows[first], kind, counts


def copies(rows: np.ndarray) -> np.ndarray:
    """For each row of an (n, k) array, whether it is a surplus copy of an earlier row."""
    surplus = np.zeros(len(rows), bool)
    if len(rows) < 2 or not np.size(rows):
        return surplus
    distinct, kind, counts = _distinct(rows)
    if len(distinct) == len(rows):
        return surplus
    originals = counts // _stacking(counts, distinct[:, -1])
    originals[_isolated(distinct, originals)] = 1
    order = np.argsort(kind, kind="stable")
    place = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    surplus[order] = place >= np.repeat(originals, counts)
    return surplus


def repeats_notice(rows: np.ndarray) -> str | None:
    """What to tell the user if an (n, k) array holds copies that chance does not explain."""
    surplus = copies(rows)
    if not surplus.any():
        return resample_doubt(rows)
    return f"{describe_copies(surplus)} A certificate that counts copies is too small."


def resample_doubt(rows: np.ndarray) -> str | None:
    """A warning for signs of copies that are too weak a ground for dropping rows."""
    if len(rows) < 2 or not np.size(rows):
        return None
    rows = np.asarray(rows, dtype=float).reshape(len(rows), -1)
    return _even_counts_doubt(rows) or _identifier_doubt(rows) or _frequent_row_doubt(rows)


def _identifier_doubt(rows: np.ndarray) -> str | None:
    """Copies that only an identifier, a time stamp or the number of the copy tells apart."""
    marks = [j for j in range(rows.shape[1] - 1) if _may_identify(rows[:, j])]
    if all(_numbers_the_rows(rows[:, j]) for j in marks) or rows.shape[1] - len(marks) < 2:
        return None
    surplus = copies(np.delete(rows, marks, axis=1))
    if surplus.mean() < HIDDEN_SHARE:
        return None
    return (
        f"{surplus.sum():,} of the {len(rows):,} rows are copies of others but for column "
        f"{' and '.join(map(str, marks))} (of the features, counting from 0). If that only "
        "numbers or dates them, the certificate is too small: leave it out of the features."
    )


def _may_identify(column: np.ndarray) -> bool:
    """Whether it rises down the table, or holds whole numbers that all differ."""
    if not np.isfinite(column).all():
        return False
    rises = column[0] < column[-1] and (np.diff(column) >= 0).all()
    return bool(rises or ((column % 1 == 0).all() and len(np.unique(column)) == len(column)))


def _frequent_row_doubt(rows: np.ndarray) -> str | None:
    """A few rows that recur often among many that do not, as when a rare class was oversampled."""
    distinct, kind, counts = _distinct(rows)
    frequent = np.argsort(-counts)[:FEWEST_EXAMINED]
    frequent = frequent[counts[frequent] >= MANY_COPIES * np.median(counts)]
    if not len(frequent):
        return None
    codes, surprises = _columns(distinct, counts, frequent)
    for row, surprise in zip(frequent, surprises, strict=True):
        others = np.where(np.arange(len(counts)) == row, 0, counts / (counts[row] - 1))
        if _match_chance(codes != codes[row], others, surprise) < UNLIKELY:
            return (
                f"Row {np.argmax(kind == row):,} (counting from 0) occurs {counts[row]:,} times, "
                "although other rows seldom come near it. If it was copied, the certificate is "
                "not about new data: fit the table without the copies."
            )
    return None


def _match_chance(differs: np.ndarray, others: np.ndarray, surprises: np.ndarray) -> float:
    """The p-value of a row's matches. `others` are the other rows' counts for each match."""
    return min(ALLOWANCE * float(others @ np.exp(-(differs @ surprises))), 1.0)


def _even_counts_doubt(rows: np.ndarray) -> str | None:
    """A warning for a few rows that recur equally often, on no grid: the counts of a resample.

    Kinds of case that are equally common look the same, so this is no ground for dropping rows.
    """
    distinct, _, counts = _distinct(rows)
    kinds, usual = len(counts), float(np.median(counts))
    if kinds < FEWEST_KINDS or usual < OFTEN:
        return None
    odd = np.abs(counts - usual) > 3 * math.sqrt(usual)  # for counts with one Poisson mean
    uneven = odd.mean() > 0.08 or (usual >= 10 and counts.min() < usual / 10)
    codes, _ = _columns(distinct, counts, np.arange(kinds))
    steps = (np.diff(np.unique(column)) for column in distinct.T)
    numbered = any(2 * len(s) + 2 >= kinds and np.allclose(s, s[0], atol=0) for s in steps)
    if uneven or numbered or _fills_a_grid(codes):
        return None
    return (
        f"The {len(rows):,} rows are {kinds:,} distinct ones, each repeated about {usual:.0f} "
        "times. If they were resampled from a smaller table, the certificate is about that table "
        "and not about new data: fit it without the copies."
    )


def describe_copies(surplus: np.ndarray) -> str:
    return (
        f"{surplus.sum():,} of the {len(surplus):,} rows are copies of other rows, repeated more "
        f"often than chance explains (the first is row {surplus.argmax():,}, counting from 0)."
    )


def _numbers_the_rows(column: np.ndarray) -> bool:
    spans = column.max() - column.min() == len(column) - 1
    return bool(len(column) >= 10 and spans and (np.diff(np.sort(column)) == 1).all())


def _stacking(counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many times each distinct row was stacked, with the whole table or with its class."""

    def factor(part: np.ndarray) -> int:
        common = int(np.gcd.reduce(part))
        return common if (len(part) - 1) * math.log(common) > -math.log(RARE) else 1

    times = np.full(len(counts), factor(counts))
    classes = np.unique(labels, return_inverse=True)[1]
    for each in range(classes.max() + 1 if classes.max() < 20 else 0):
        times[classes == each] *= factor((counts // times)[classes == each])
    return times


def _isolated(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Which distinct rows are repeated although they have too few near misses."""
    found = np.zeros(len(counts), bool)
    repeated = np.flatnonzero(counts > 1)
    if not len(repeated) or len(counts) < 2:
        return found
    codes, surprises = _columns(distinct, counts, repeated)
    if _fills_a_grid(codes):
        return found
    room = max(BUDGET // codes.size, FEWEST_EXAMINED)
    sample = np.random.default_rng(0).permutation(len(repeated))[:room]
    examined = np.union1d(sample, np.argsort(-counts[repeated])[: room // 4])
    chance, near = np.ones((2, len(repeated)))  # the second counts near misses for each match
    for index in examined:
        row = repeated[index]
        differs, others = codes != codes[row], counts / (counts[row] - 1)
        others[row] = 0
        chance[index] = _match_chance(differs, others, surprises[index])
        near[index] = others @ (differs[:, surprises[index] > 0].sum(1) <= 2)

    level = _telling_level(chance[sample], len(counts) * len(sample) / len(repeated))
    common = len(repeated) >= max(10, len(counts) / 10)
    if common and np.median(near[sample]) < FEW_NEAR_MISSES:
        copied = (near < MANY_NEAR_MISSES) | (chance < 1)
    elif np.median(chance[sample]) <= level:
        copied = chance < 1
    else:
        copied = chance <= level
    found[repeated] = copied[sample].mean() > 0.5
    found[repeated[examined]] = copied[examined]
    return found


def _telling_level(chances: np.ndarray, rows: float) -> float:
    """The largest p-value that far more of `rows` reach than chance allows (Benjamini-Hochberg)."""
    levels, ranks = np.sort(chances), np.arange(1, len(chances) + 1)
    telling = special.bdtrc(ranks - 1, math.ceil(rows), levels) < RARE
    telling &= levels * rows <= CHANCE_SHARE * ranks
    return float(levels[telling].max(initial=RARE / rows))


def _fills_a_grid(codes: np.ndarray) -> bool:
    """Whether the rows fill a grid of a few coarse columns, from which the others follow."""
    levels, cells, groups = codes.max(0) + 1, 1, np.zeros(len(codes), np.int64)
    for j in np.argsort(levels):
        if 3 * levels[j] > len(codes) or cells > 3 * len(codes):
            break
        pairs, groups = np.unique(groups * levels[j] + codes[:, j], return_inverse=True)
        cells *= int(np.bincount(pairs // levels[j]).max())
        if len(pairs) == len(codes):
            return cells <= 3 * len(codes)
    return False


def _columns(
    distinct: np.ndarray, counts: np.ndarray, repeated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values' ranks (d, k), and -log of the chance of each value in the repeated rows.

    Columns in one order, such as x and log x, say the same and count once.
    """
    columns: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
    for column in distinct.T:
        values, ranks = np.unique(column, return_inverse=True)
        ranks = ranks.astype(np.int32)
        key = min(ranks.tobytes(), (len(values) - 1 - ranks).tobytes())
        chance = _value_chances(values, ranks, counts)[repeated]
        columns[key] = ranks, np.maximum(chance, columns[key][1]) if key in columns else chance
    codes, chances = zip(*columns.values(), strict=True)
    return np.column_stack(codes), -np.log(np.column_stack(chances))


def _value_chances(values: np.ndarray, ranks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each distinct row, the chance that another row has its value in this column."""
    if len(values) == 1 or not np.isfinite(values).all():
        return np.ones(len(ranks))
    weights, sizes, gaps = np.bincount(ranks, counts), np.bincount(ranks), np.diff(values)
    shared = (weights[ranks] - counts) / (counts.sum() - counts)
    # A value that no other row has is as likely as two rows' being one step of the grid apart.
    steps = (sizes[1:] * sizes[:-1])[gaps <= 1.5 * gaps.min()].sum()
    chance = np.maximum(shared, steps / math.comb(len(ranks), 2))
    # Measurements pile up at zero and at the ends of their scale, often in all columns at once.
    piles = (values == 0) | (values == values[0]) | (values == values[-1])
    piles &= (weights > 1.5 * weights.mean()) & (len(values) > 2)
    return np.where(piles[ranks], 1.0, chance)
