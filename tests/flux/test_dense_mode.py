"""Mode dense in a real Flux."""


def test_no_gpu_is_left_without_cores(start):
    flux = start("two-socket", brokers=2, policy={"mode": "dense"})
    jobs = [flux.submit("-n1", "-g1", f"-c{cores}") for cores in (7, 9, *[2] * 6)]
    assert len({(host, *gpus) for job in jobs for host, gpus in flux.started(job)}) == 8


def test_nodes_that_jobs_require_are_spared_after_a_reload_too(start):
    flux = start("two-socket", brokers=2, policy={"mode": "dense"})
    flux.start("-n1", "-g1", "--requires=host:node0")
    flux.flux("module", "reload", "sched-rverify")
    assert flux.started(flux.submit("-n1", "-g1")) == [("node1", [0])]
