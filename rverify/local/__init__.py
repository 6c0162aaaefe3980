"""The single-node ledger behind rverify run."""
