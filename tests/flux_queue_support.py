"""Shorthand for the commands of the queue, with --uri."""

import subprocess

from support import RVERIFY, rverify_in_process, wait_until

from rverify.placement.report.job_rows import JobFilter
from rverify.plugins.fluxcore.queue.commands import FluxJobQueue


class Queue:
    """The queue of one instance. What only reads it shares one connection, since each takes a process."""

    def __init__(self, instance):
        self.instance = instance
        self.uri = instance.uri
        self.reader = FluxJobQueue(self.uri, warn=print)

    def command(self, name, *arguments, status=0):
        return rverify_in_process(name, "--uri", self.uri, *arguments, status=status)

    def detach(self, script, *options):
        return self.command("run", "--detach", *options, "--", "sh", "-c", script).stdout.strip()

    def start(self, *arguments, **options):
        """A `run` in the foreground, as a process of its own."""
        words = [RVERIFY, "run", "--uri", self.uri, *map(str, arguments)]
        pipe = subprocess.PIPE
        return subprocess.Popen(words, **{"stdin": pipe, "stdout": pipe, "stderr": pipe, **options})

    def ends(self, *jobs):
        return [(row.state, row.exit_status) for row in self.reader.wait(jobs)]

    def log(self, job):
        return b"".join(self.reader.read_log(job, follow=False)).decode()

    def rows(self, name):
        return self.reader.jobs(JobFilter(name=name))

    def flux(self, *words):
        return self.instance.out("flux", *words)

    def wait_for_flux(self):
        """Wait until Flux has no job left, without any command of rverify, which would tidy up."""
        wait_until(lambda: not self.flux("job", "list"), seconds=60)


def lines_of(path):
    return sorted(path.read_text().split()) if path.exists() else []
