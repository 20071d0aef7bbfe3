"""The figures that Shen et al. (2023) report, to print beside ours. No result is computed from them."""

Figures = dict[str, dict[str, float]]  # by row, then by column

GP_BENCHMARK = "gp"


def _table(columns: list[str], rows: dict[str, list[float]]) -> Figures:
    return {label: dict(zip(columns, values, strict=True)) for label, values in rows.items()}


_SIZES = [f"{ways}-way {shots}-shot" for ways in (5, 20) for shots in (1, 5)]
_DOMAINS, _FULL = ["Art", "Clipart", "Product", "Real World", "Average"], [73.31, 64.92, 83.38, 83.54, 76.29]

PUBLISHED: dict[tuple[str, str], Figures] = {
    (GP_BENCHMARK, "table1"): _table(
        ["NLL"], {"CNP": [0.0935], "NP": [0.8649], "ANP": [-0.1165], "HNP (paper)": [-0.5207]}
    ),
    ("office-home", "table2"): _table(
        _SIZES,
        {
            "ERM": [66.04, 73.62, 39.25, 47.14],
            "VMTL": [49.71, 65.75, 27.50, 42.82],
            "MAML": [60.58, 75.29, 34.29, 48.39],
            "ProtoNet": [57.19, 74.97, 32.72, 49.75],
            "DGP": [65.89, 79.96, 31.48, 49.46],
            "CNP": [43.33, 55.07, 10.57, 12.02],
            "NP": [33.66, 53.99, 5.25, 11.40],
            "TNP-D": [65.49, 78.94, 41.61, 59.19],
            "HNP (paper)": [76.29, 80.80, 51.82, 59.97],
        },
    ),
    ("domainnet", "table2"): _table(
        _SIZES,
        {
            "ERM": [59.95, 68.52, 38.62, 47.85],
            "VMTL": [42.24, 57.37, 18.05, 31.38],
            "MAML": [53.21, 65.24, 17.10, 20.35],
            "ProtoNet": [53.71, 68.80, 31.90, 47.59],
            "DGP": [50.93, 63.32, 25.46, 38.63],
            "CNP": [37.90, 40.53, 5.12, 5.14],
            "NP": [20.58, 20.53, 5.12, 5.11],
            "TNP-D": [49.10, 67.39, 28.83, 47.69],
            "HNP (paper)": [62.36, 69.38, 39.32, 48.56],
        },
    ),
    ("office-home", "table3"): _table(
        _DOMAINS,
        {
            "Neither": [62.64, 56.87, 75.18, 73.68, 67.09],
            "Without z": [69.39, 63.10, 80.66, 79.99, 73.29],
            "Without w": [67.02, 60.70, 78.26, 78.47, 71.11],
            "z and w": _FULL,
        },
    ),
    ("office-home", "table4"): _table(
        _SIZES[:2],
        {
            "Deterministic MLP": [64.93, 72.39],
            "Deterministic transformer without tokens": [70.22, 76.15],
            "Deterministic transformer with tokens": [70.61, 76.70],
            "Probabilistic MLP": [73.30, 77.94],
            "Probabilistic transformer without tokens": [75.25, 80.42],
            "Probabilistic transformer with tokens": [76.29, 80.80],
        },
    ),
    ("office-home", "table5"): _table(
        _DOMAINS,
        {
            "Concat": [65.69, 58.64, 77.54, 77.10, 69.74],
            "Add": [69.92, 63.73, 78.81, 79.03, 72.87],
            "At the token": _FULL,
        },
    ),
    ("office-home", "table6"): _table(
        [f"5-way {shots}-shot" for shots in (1, 5, 10, 20)],
        {"TNP-D": [65.49, 78.94, 80.81, 81.12], "HNP (paper)": [76.29, 80.80, 81.28, 81.56]},
    ),
    ("domainnet", "table7"): _table(
        [f"{ways}-way 1-shot" for ways in (5, 20, 25, 30, 35, 40)],
        {
            "TNP-D": [49.10, 28.83, 25.93, 24.08, 22.62, 21.64],
            "HNP (paper)": [62.36, 39.32, 35.72, 32.27, 31.27, 29.31],
        },
    ),
    ("office-home", "table8"): _table(["ms"], {"CNP": [40], "NP": [50], "TNP-D": [80], "HNP (paper)": [150]}),
}
