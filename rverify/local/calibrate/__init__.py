"""Find each GPU's session limit and speed by running the user's own command: the work of `rverify calibrate`.

A *trial* starts some *copies* of the command at once on one GPU. Three processes take part for each GPU:

    calibrate           chooses the next GPU, watches the queue, and shows progress
      supervisor        a fork that does what `run --exclusive` does, in a session of its own
        worker          the job's command. It runs the trials, and reports them to calibrate through a pipe
          copies

So the GPU is held by an ordinary job, which is queued, confined and cancelled as any other. The trials end if any of
the three is killed, and the others then end the copies.

    calibration     measure the GPUs one after another
    candidates      choose the GPUs
    gpu_job         start the job for one GPU, read its reports, and end it
    policy          rank the GPUs, and write the policy
    worker          the worker's main function
    search          decide how many copies to try next
    trials          run one trial
    host_memory     say how much of the host's memory is left
    records         the settings, the reports and the results

Start with `calibration`, and then read `search`.
"""
