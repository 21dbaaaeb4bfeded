"""Files become problems, and steps become batches."""
