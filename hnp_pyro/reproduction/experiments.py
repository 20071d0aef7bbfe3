"""The rows and columns of each experiment in section 4 of the paper."""

from dataclasses import dataclass, field, replace
from typing import Any

from hnp_pyro.contract import Kind
from hnp_pyro.variants import Builder

ACCURACY, INFERENCE_TIME, STEP_TIME = "accuracy %", "inference ms", "training step ms"
REGRESSION_SHOTS = 5
SAMPLE_COUNTS = 1, 5, 10, 20, 30


@dataclass(frozen=True)
class Row:
    label: str
    variant: str | Builder
    options: dict[str, Any] = field(default_factory=dict)
    samples: tuple[int, int] | None = None  # Nz and Nw, in training and in prediction

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.variant, str)

    @property
    def serves_any_ways(self) -> bool:
        """`paper` has a token for each class, and a user's own model may have."""
        return self.is_built_in and self.variant != "paper"


@dataclass(frozen=True)
class Column:
    label: str
    ways: int | None
    shots: int
    metric: str = ACCURACY
    task: str | None = None
    against: Row | None = None  # the paired difference from this row, in place of the score


@dataclass(frozen=True)
class Experiment:
    title: str
    rows: list[Row]
    columns: list[Column]
    kind: Kind = "classification"
    by_task: bool = False  # a column for each task goes first


def _alone_and_pooled(names: dict[str, str]) -> list[Row]:
    alone = [Row(label, variant) for label, variant in names.items()]
    return alone + [Row(f"{label}, pooled", variant, {"pooled": True}) for label, variant in names.items()]


def _ablation(label: str, **options: Any) -> Row:
    return Row(label, "paper", options)


def _size(ways: int, shots: int) -> Column:
    return Column(f"{ways}-way {shots}-shot", ways, shots)


def _against_full_model(column: Column) -> Column:
    return replace(column, label=f"{column.label} less the full model's", against=PAPER)


def samples_row(z_samples: int, w_samples: int) -> Row:
    samples = None if (z_samples, w_samples) == (5, 10) else (z_samples, w_samples)  # the variant's own
    return Row(f"Nz = {z_samples}, Nw = {w_samples}", "paper", samples=samples)


PAPER, DEFAULT = Row("HNP (paper)", "paper"), Row("HNP (default)", "default")
_NEURAL_PROCESSES = {"CNP": "cnp", "NP": "np", "ANP": "anp", "TNP-D": "tnp-d"}
_META_LEARNERS = {"MAML": "maml", "ProtoNet": "protonet", "DGP": "dgp"} | _NEURAL_PROCESSES
_MULTI_TASK = {"ERM": "erm", "VMTL": "vmtl", "Multi-head": "multi-head", "Soft sharing": "soft-sharing"}
_NETWORKS = {"MLP": "mlp", "transformer without tokens": "no-tokens", "transformer with tokens": "tokens"}
_AVERAGE, _TWO_SHOTS = Column("Average", 5, 1), [_size(5, 1), _size(5, 5)]
_SWEPT = [*_alone_and_pooled({"TNP-D": "tnp-d"}), PAPER]
_SAMPLES = sorted({(count, 10) for count in SAMPLE_COUNTS} | {(5, count) for count in SAMPLE_COUNTS})
_REGRESSION = [Column(metric, None, REGRESSION_SHOTS, metric) for metric in ("NLL", "RMSE", "95% coverage %")]

EXPERIMENTS = {
    "table1": Experiment(
        "Table 1: regression from 5 context points a task",
        [*_alone_and_pooled(_NEURAL_PROCESSES), PAPER, DEFAULT],
        _REGRESSION,
        "regression",
    ),
    "table2": Experiment(
        "Table 2: classification accuracy, %",
        [*(Row(*each) for each in _MULTI_TASK.items()), *_alone_and_pooled(_META_LEARNERS), PAPER, DEFAULT],
        [_size(ways, shots) for ways in (5, 20) for shots in (1, 5)],
    ),
    "table3": Experiment(
        "Table 3: the latent variables; 5-way 1-shot accuracy, %",
        [
            _ablation("Neither", z=False, w=False),
            _ablation("Without z", z=False),
            _ablation("Without w", w=False),
            _ablation("z and w"),
        ],
        [_AVERAGE, _against_full_model(_AVERAGE)],
        by_task=True,
    ),
    "table4": Experiment(
        "Table 4: the inference networks; accuracy, %",
        [_ablation(f"Deterministic {label}", inference=name, deterministic=True) for label, name in _NETWORKS.items()]
        + [_ablation(f"Probabilistic {label}", inference=name) for label, name in list(_NETWORKS.items())[:2]]
        + [_ablation("Probabilistic transformer with tokens")],
        [*_TWO_SHOTS, *map(_against_full_model, _TWO_SHOTS)],
    ),
    "table5": Experiment(
        "Table 5: how z reaches w; 5-way 1-shot accuracy, %",
        [
            *(_ablation(merge.title(), merge=merge) for merge in ("concat", "add", "multiply")),
            _ablation("At the token"),
        ],
        [_AVERAGE, _against_full_model(_AVERAGE)],
        by_task=True,
    ),
    "table6": Experiment("Table 6: more shots; accuracy, %", _SWEPT, [_size(5, shots) for shots in (1, 5, 10, 20)]),
    "table7": Experiment(
        "Table 7: more ways; accuracy, %", _SWEPT, [_size(ways, 1) for ways in (5, 20, 25, 30, 35, 40)]
    ),
    "table8": Experiment(
        "Table 8: the time to condition on a 5-way 1-shot episode and predict its queries",
        [*(Row(*each) for each in _NEURAL_PROCESSES.items()), PAPER],
        [Column("ms", 5, 1, INFERENCE_TIME)],
    ),
    "figure4": Experiment(
        "Figure 4: one episode of the GP benchmark",
        [*(Row(*each) for each in _NEURAL_PROCESSES.items()), PAPER, DEFAULT],
        _REGRESSION[:1],
        "regression",
    ),
    "figure5": Experiment(
        "Figure 5: the numbers of samples; 5-way 1-shot",
        [samples_row(*counts) for counts in _SAMPLES],
        [Column("Accuracy, %", 5, 1), Column("ms a training step", 5, 1, STEP_TIME)],
    ),
}
