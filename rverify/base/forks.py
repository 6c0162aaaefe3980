"""A child that is forked while another thread imports a module, or holds a lock, waits for that thread for ever."""

import os
from _thread import RLock  # `threading` is slow to import

no_forks = RLock()
"""No thread forks while another holds it."""

os.register_at_fork(before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=no_forks.release)
