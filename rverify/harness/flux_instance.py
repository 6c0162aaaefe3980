"""A throw-away Flux instance on real brokers.

with FluxInstance("node.xml", policy={"mode": "pack"}) as instance:
    instance.run("flux", "run", "-n1", "-g1", "printenv", "CUDA_VISIBLE_DEVICES")
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rverify.base.errors import UnavailableError
from rverify.base.files import FilePath, source_name
from rverify.binding.runtimes import MASK_VARIABLES
from rverify.harness.sandbox import Sandbox
from rverify.placement.model.policy import Policy
from rverify.plugins.fluxcore.install.loading import require_supported_flux
from rverify.plugins.fluxcore.install.start import Launch, start_command
from rverify.topology.reader import read_xml

_ALL_LOCAL = {"FLUX_IPADDR_INTERFACE": "lo", "FLUX_URI_RESOLVE_LOCAL": "1"}  # only loopback, and never ssh


class FluxInstance(Sandbox):
    """`nodes` simulates a cluster on one broker, and `brokers` starts that many real ones, as node0, node1, ...

    `plugins=False` is stock Flux. `options` go to `flux start`, and `launcher`, such as an srun line, before it.
    """

    def __init__(
        self,
        topology: FilePath,
        *,
        policy: Policy | Mapping[str, Any] | None = None,
        nodes: int | None = None,
        brokers: int | None = None,
        plugins: bool = True,
        scheduler: bool = True,
        options: Sequence[str] = (),
        launcher: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__("Flux")
        data = policy.data if isinstance(policy, Policy) else policy
        self._launch = Launch(read_xml(topology), source_name(topology), nodes, brokers, data, None, scheduler, plugins)
        self._options, self._launcher, self._extra_env = options, launcher, env or {}
        self.uri = ""

    @staticmethod
    def missing() -> str | None:
        """Why an instance cannot be started here, if it cannot."""
        try:
            require_supported_flux()
        except UnavailableError as error:
            return str(error)
        return None

    def _start(self) -> None:
        require_supported_flux()
        outside = ("FLUX_URI", "FLUX_JOB_ID", *MASK_VARIABLES)
        env = {
            name: value for name, value in os.environ.items() if name not in outside and not name.startswith("SLURM_")
        }
        command, self.env = start_command(self._launch, self.folder, {**env, **_ALL_LOCAL, **self._extra_env})
        # The initial program waits on a pipe of ours, so the instance ends when this process does, however that ends.
        program = ["sh", "-c", 'echo "$FLUX_URI"; exec cat >/dev/null']
        self.uri = self.env["FLUX_URI"] = self._spawn([*self._launcher, *command, *self._options, *program])
