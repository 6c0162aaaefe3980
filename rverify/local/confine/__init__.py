"""Confine a job to its own GPUs' device files, for the policy's `enforce.devices`.

The job's command starts in a mount namespace with a private /dev, from which the files of all other GPUs are absent.
The runtimes know that from containers: they skip those GPUs, and count the rest from 0. The job's `run` stays outside.

    plan          what one job may open, and the step that its process takes between fork and exec
    gpu_files     which files of /dev are a GPU's, and whose
    private_dev   build the private /dev, and return to the one outside
    namespaces    enter the namespaces, mount, and say why the kernel refuses

This package knows nothing of queues. Start with `plan`. Commands within the job learn of their confinement from
`rverify.topology.drivers.confinement`.
"""
