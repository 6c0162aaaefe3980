from support import write


def test_dense_learns_from_the_jobs_in_the_ledger(box):
    """Each type has two GPUs to itself, and GPU 0 goes first unless a job has shown that it needs that."""
    types = {"low": {"gpus": "0-1"}, "high": {"gpus": "2-3"}}
    flags = ("--policy", write(box.folder / "policy.yaml", {"mode": "dense", "job_types": types}))
    assert box.mask(*flags) == "0"
    box.hold(*flags, "--type", "low")
    assert box.mask(*flags) == "2"
