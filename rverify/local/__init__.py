"""The daemonless ledger behind `rverify run`: one node's queue, kept in a directory."""
