"""The health check, the Prolog, and their installation. Installed scripts name this package and `task_prolog.py`."""
