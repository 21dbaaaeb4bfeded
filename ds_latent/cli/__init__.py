"""The command line: it parses and prints, and is the only code that chooses an exit status."""

from ds_latent.cli.entry import main, run

__all__ = ["main", "run"]
