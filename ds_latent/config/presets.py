"""The methods that `sft.method` names, each as the settings that make it."""

from pathlib import Path
from typing import Any

from ds_latent.config.yaml_files import read_yaml

PRESETS: dict[str, dict[str, Any]] = read_yaml(Path(__file__).with_suffix(".yaml"))
DEFAULT_PRESET = "packed-tokens"
"""The winner of the league on a pretrained model."""
BARE_PRESET = "atp-latent"
"""What the settings' own defaults amount to."""
