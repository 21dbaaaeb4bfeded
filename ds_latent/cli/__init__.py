"""The command line: it parses and prints, and is the only code that chooses an exit status."""
