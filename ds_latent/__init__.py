"""Train language models that reason in continuous latent vectors.

`train`, `evaluate` and `probe` run what the commands run, `LatentReasoner` is a trained model, and
`ds_latent.parts` has what a new method is built from.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ds_latent.common.errors import Interrupted, UserError

if TYPE_CHECKING:
    from ds_latent.api.evaluation import evaluate, probe
    from ds_latent.api.training import train
    from ds_latent.model.reasoner import LatentReasoner
    from ds_latent.trainer.callbacks import Callback

__all__ = ["Callback", "Interrupted", "LatentReasoner", "UserError", "evaluate", "probe", "train"]

# Imported on demand, so that `--help` does not wait for torch.
_HOMES = {
    "train": "api.training",
    "evaluate": "api.evaluation",
    "probe": "api.evaluation",
    "LatentReasoner": "model.reasoner",
    "Callback": "trainer.callbacks",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
