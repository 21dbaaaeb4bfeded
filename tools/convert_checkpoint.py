"""python tools/convert_checkpoint.py RUN_OR_CHECKPOINT OUT [--best]: `ds-latent export`."""

import sys

from ds_latent.cli import main

sys.exit(main(["export", *sys.argv[1:]]))
