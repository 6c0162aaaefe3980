"""Run one machine's scheduler, one transaction at a time, in whichever process holds the lock.

Only this package changes the queue. Its `state` module is private to it: other code calls one of the transactions in
`job_changes` or `admin`, or reads a `view.LedgerView`. It imports `machine`, `store`, `liveness` and `system`, and
starts no command. Start with `ledger.Ledger.transact`, and then read `job_changes`.

A job has one form throughout, the engine's `Job`. Beside it the ledger keeps a `Dispatch`, which names the job's
process, and that process keeps an `OwnJob`, with the job's command and its open files.

A transaction
-------------

1. Lock the directory, and load the node, the rules and the jobs.
2. Reconcile: drop the jobs that have died, and recover those that run but are missing from the file.
3. Tell the engine what the drivers say, and what the jobs of other state directories hold. A new reading also goes
   into each job's record of use (`job_uses`).
4. Make the caller's change.
5. Schedule.
6. Append the events, replace ledger.json, and unlock. If any step failed, nothing is saved.
7. Wake the processes whose jobs were offered GPUs, or were preempted.

Offers
------

The process that schedules is seldom the one that is to run the job, and in a group it may be another user's. So the
engine's start is only an *offer*. The job's own process checks it against the admin's rules, and *accepts* it in a
transaction of its own. So nothing in ledger.json has to be trusted, and an offer to a stopped process can be revoked.
A job that is *set aside* keeps its place in the queue, but the scheduler skips it and reserves nothing for it.

    waiting ---offer---> offered ---accept---> running ---release---> gone
       ^                    |
       +---- set aside <----+   its process is stopped, or declines

An example
----------

GPU 0 takes one session. Two users each type `rverify run`, as processes A and B:

    process   transaction                                          ledger.json afterwards
    A         submits job 1, is offered GPU 0, accepts at once     1 running
    B         submits job 2, for which there is no room            1 running, 2 waiting
              (B sleeps on its pipe. A's command runs, and ends.)
    A         releases job 1, offers GPU 0 to job 2, wakes B       2 offered
    B         checks the offer, publishes it in its socket,        2 running
              and accepts

- If A and its command are killed, nobody wakes B. But B looks at job 1's pipe several times a second, finds that
  nobody holds it, and starts a transaction. Step 2 drops job 1, and step 5 offers the GPU to job 2.
- If B is stopped with Ctrl-Z, the next transaction sets job 2 aside and offers the GPU to a later job. Once B is
  continued, it puts job 2 back in its old place.
- If the directory is deleted while job 1 runs, A and B write back the rules and their own jobs from memory. Should A be
  stopped meanwhile, step 2 recovers job 1 from its socket, so that GPU 0 is not given out twice.
"""
