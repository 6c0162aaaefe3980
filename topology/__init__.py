"""The model of a node, read from hwloc XML, and its restriction to an allocation."""
