"""The only code that imports deepspeed or torch.distributed."""
