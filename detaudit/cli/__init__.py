"""The command line: it parses arguments, calls the rest of the package, prints, and sets the exit status.

No other package exits. Read `main.py` first for the commands. `options.py` declares their flags, and `exit_status.py`
turns their errors into statuses.
"""
