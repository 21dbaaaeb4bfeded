"""The Python interface. The command line and the tools call it, and nothing else starts a run."""
