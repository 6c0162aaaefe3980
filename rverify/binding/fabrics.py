"""What restricts UCX, NCCL and libfabric's Slingshot provider to some NICs."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from rverify.binding.rules import FabricRules

if TYPE_CHECKING:
    from rverify.topology.model import Nic

RULES = (
    FabricRules("openfabrics", "UCX_NET_DEVICES"),
    FabricRules("openfabrics", "NCCL_IB_HCA", prefix="="),  # without it, mlx5_1 matches mlx5_10 too
    FabricRules("slingshot", "FI_CXI_DEVICE_NAME"),
)


def nic_entry(nic: Nic) -> str:
    """The NIC as those variables spell it. Slingshot's network interface hsnN (or hsiN) belongs to the device cxiN."""
    return re.sub(r"^hs[in](?=\d+$)", "cxi", nic.name) if nic.kind == "slingshot" else f"{nic.name}:{nic.port or 1}"
