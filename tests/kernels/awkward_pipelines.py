"""Random pipelines, and small tables with ties, gaps, constants, and rare or unseen categories."""

import pandas as pd
from sklearn import preprocessing as pre
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

NUMBERS = ["smooth", "tied", "gappy", "flag", "constant", "nearly empty"]
TEXTS = ["colour", "rare", "gappy text", "grade"]


def pick(random, *options):
    return options[random.integers(len(options))]


def some(random, names):
    return [str(name) for name in random.permutation(names)[: random.integers(1, len(names) + 1)]]


def table(random, n_rows):
    def with_gaps(values, share):
        return pd.Series(values).mask(random.random(n_rows) < share)

    return pd.DataFrame(
        {
            "smooth": random.normal(50, 10, n_rows),
            "colour": random.choice(["red", "Green", "blue"], n_rows),
            "tied": random.poisson(1.5, n_rows),
            "gappy": with_gaps(random.exponential(size=n_rows).round(1), 0.2),
            "rare": random.choice(list("zebra"), n_rows, p=[0.5, 0.44, 0.03, 0.02, 0.01]),
            "flag": (random.random(n_rows) < 0.1).astype(float),
            "gappy text": with_gaps(random.choice(["low", "none", "high"], n_rows), 0.05),
            "constant": 0.1,
            "grade": pd.Categorical(random.choice(list("cab"), n_rows), categories=list("cbad")),
            "nearly empty": with_gaps(random.normal(size=n_rows), pick(random, 0.5, 0.97, 1)),
        }
    )


def scaler(random):
    return pick(
        random,
        pre.StandardScaler(),
        pre.StandardScaler(with_mean=False),
        pre.StandardScaler(with_std=False),
        pre.MinMaxScaler(pick(random, (0, 1), (-2, 3)), clip=pick(random, False, True)),
        pre.MaxAbsScaler(),
        pre.RobustScaler(quantile_range=pick(random, (25, 75), (10, 95))),
    )


def expansion(random):
    spline = pre.SplineTransformer(
        n_knots=pick(random, 2, 4, 5),
        degree=pick(random, 1, 2, 3),
        knots=pick(random, "uniform", "quantile"),
        extrapolation=pick(random, "constant", "constant", "linear", "continue"),
        include_bias=pick(random, True, False),
    )
    polynomial = pre.PolynomialFeatures(
        pick(random, 2, (2, 3)),
        interaction_only=pick(random, False, True),
        include_bias=pick(random, True, False),
    )
    return pick(random, spline, spline, polynomial)


def imputer(random, *strategies):
    return SimpleImputer(
        strategy=pick(random, "most_frequent", "constant", *strategies),
        add_indicator=random.random() < 0.3,
        keep_empty_features=random.random() < 0.8,
    )


def encoder(random):
    limits = pick(random, {}, {}, {"min_frequency": pick(random, 4, 0.3)}, {"max_categories": 3})
    one_hot = pre.OneHotEncoder(
        handle_unknown=pick(random, "ignore", "ignore", "infrequent_if_exist"),
        drop=pick(random, None, None, None, "first", "if_binary"),
        sparse_output=pick(random, False, True),
        **limits,
    )
    ordinal = pre.OrdinalEncoder(
        handle_unknown="use_encoded_value",
        unknown_value=-1,
        encoded_missing_value=-2,
        **limits,
    )
    return pick(random, one_hot, one_hot, ordinal)


def preparation(random):
    """Steps that turn ``table`` into numbers with no gaps."""

    def perhaps(step, chance):
        return [step] * (random.random() < chance)

    numbers = make_pipeline(
        *perhaps(scaler(random), 0.1),
        imputer(random, "median", "median", "mean"),
        *perhaps(expansion(random), 0.3),
        *perhaps(scaler(random), 0.3),
    )
    texts = make_pipeline(*perhaps(imputer(random), 0.4), encoder(random))
    selector = make_column_selector(dtype_include="number")
    branches = [
        (numbers, pick(random, some(random, NUMBERS), selector, [0, 2, 3], slice(2, 4))),
        (texts, some(random, TEXTS)),
        *perhaps(("passthrough", ["tied"]), 0.2),
        *perhaps((encoder(random), ["tied", "gappy"]), 0.2),
    ]
    columns = make_column_transformer(
        *(branches if random.random() < 0.5 else branches[::-1]),
        sparse_threshold=pick(random, 0, 0.3, 0.6),
    )
    return [columns, *perhaps(scaler(random), 0.3)]
