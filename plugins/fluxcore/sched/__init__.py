"""`sched-rverify`: the placement scheduler behind Flux's scheduler protocol (RFC 27)."""
