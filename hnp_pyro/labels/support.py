"""Which models can use unlabelled rows and score novelty."""

from hnp_pyro.contract import Model
from hnp_pyro.errors import InputError
from hnp_pyro.parts.classification import PrototypePrior


def has_prototypes(model: Model) -> bool:
    """Whether w points at each class's rows, and takes soft labels. A prior that wraps the default one counts."""
    return any(isinstance(part, PrototypePrior) for part in model.modules())


def require_prototypes(model: Model, purpose: str) -> None:
    if not has_prototypes(model):
        raise InputError(f"The {model.record.variant} variant cannot {purpose}: train the default variant.")
