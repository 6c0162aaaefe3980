"""A Slurm cluster whose daemons can be restarted, as an admin does after a change to slurm.conf."""

from rverify import SlurmCluster


class RestartableCluster(SlurmCluster):
    """Its hooks write to a /run and a /var/log of the cluster's own."""

    def restart(self):
        """Stop and start the daemons, and wait until the nodes have registered again."""
        started = self.log().count("restarting")
        self._process.stdin.write("\n")
        self._process.stdin.flush()
        self.wait_until(lambda: self.log().count("restarting") > started, "the daemons to stop")
        self.wait_until(self._is_settled, "the nodes to register")

    def _script(self):
        """Return the usual script with its daemons in a function, which it calls again for each line of input."""
        lines = super()._script().splitlines()[:-2]  # without the two that report the start and wait for the end
        daemons = [f'{line} pids="$pids $!"' for line in lines if line.endswith("&")]
        # The hooks write to these two folders, which are here the cluster's own.
        private = ["mount -t tmpfs tmpfs /run", "mkdir var-log", "mount --bind var-log /var/log"]
        loop = ["echo started >&3", "while read -r _; do", "kill $pids; wait $pids || true", "echo restarting", "start"]
        return "\n".join(
            [*lines[: -len(daemons)], *private, "start() {", "pids=", *daemons, "}", "start", *loop, "done"]
        )
