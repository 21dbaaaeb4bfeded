from ds_latent.cli import run

run()
