"""Preemption: end running jobs so that a job of higher priority can start.

A running job is *eligible* for preemption once it has run for its `preemptible_after`. If a waiting job does not fit,
the scheduler looks for *victims* among the eligible jobs of lower priority. It looks for the set that loses the least
*work*, which is a job's GPUs times the seconds that it has run, plus one second for its start. Nothing is preempted
unless the waiting job can then start.

Example: three jobs with priority 1 and `preemptible_after: 0` fill a node with 4 GPUs. At time 100, a job of priority
16 asks for 2 GPUs.

    job    GPUs  started  work at time 100
    pair   2     50       2 x 51  = 102
    old    1     0        1 x 101 = 101
    young  1     50       1 x 51  =  51

1. The search takes all three off the node, and puts back each one that still leaves room, the most work first. `pair`
   can stay, and then neither of the others can. That gives the victims `old` and `young`, which lose 152.
2. It then backtracks for a limited number of steps. If `pair` goes, both others can stay. That loses only 102.
3. The engine returns `Preempted(pair)`, and books a *claim* on GPUs 2-3 for the new job, so that no other job takes
   them while `pair` shuts down (see `allocations.py`).
4. The driver ends `pair`, and sends `Finish`. In the next pass, the claim turns into a start.

For a job on several nodes, steps 1 and 2 run on each candidate node, and the cheapest nodes are taken. Reservations
ahead of the job restrict preemption just as they restrict backfill.

The driver can also name jobs as *idle* (`SetIdle`). Any job that wants GPUs may preempt those, and they lose no work.

    preemption.py         chooses the victims for one job. Start reading here
    preemptible_jobs.py   which running jobs are eligible, and what the nodes would be without them

This package only plans. It reads the pool, the allocations and the reservations, and the dispatcher carries a plan out.
"""
