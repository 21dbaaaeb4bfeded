import sys

from ds_latent.cli import main

sys.exit(main())
