"""Train language models that reason in continuous latent vectors."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_latent.model.reasoner import LatentReasoner

__all__ = ["LatentReasoner"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `--help` does not wait for torch.
    if name == "LatentReasoner":
        from ds_latent.model.reasoner import LatentReasoner

        return LatentReasoner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
