"""The health check and the Prolog: check this node's GPUs, drain or resume it, and write the TaskProlog's table.

slurmd runs them as root, through scripts that clear the environment. A node is drained only for a finding that is
certain. A failure of our own is logged, and the exit status is then 0.
"""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Sequence
from functools import partial

from rverify.base.errors import InputError, RverifyError, UnavailableError
from rverify.base.limits import MAX_GPUS
from rverify.base.text import named_ids
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.controller import Controller
from rverify.plugins.slurm.hooks.drained_errors import DrainedErrors
from rverify.plugins.slurm.hooks.driver_faults import driver_finding, seconds_for_drivers
from rverify.plugins.slurm.hooks.failed_cards import STAYS_OUT, FailedCards
from rverify.plugins.slurm.hooks.given_gpus import note_job
from rverify.plugins.slurm.hooks.log import log
from rverify.plugins.slurm.hooks.nic_choice import nic_choice
from rverify.plugins.slurm.hooks.node_check import NodeCheck, node_config
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.plugins.slurm.hooks.node_jobs import gpu_holders, requeue
from rverify.plugins.slurm.hooks.node_state import NodeState
from rverify.plugins.slurm.hooks.settings import JOB_MUST_NOT_RUN, HookSettings
from rverify.plugins.slurm.hooks.task_table import task_table
from rverify.plugins.slurm.jobs.nodes import REASON_PREFIX
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.error_record import ErrorRecord
from rverify.topology.drivers.query import query_drivers

_SAFE_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")  # the name becomes part of paths that root writes
_GPU_INDEXES = re.compile(r"[0-9,]{0,1000}")
_MAX_JOBS_IN_REASON = 8  # the log has them all


def main(arguments: Sequence[str]) -> int:
    """Run a hook on the arguments that `__main__` lists, and return its exit status. No error escapes."""
    try:
        # Scripts that earlier releases installed pass fewer words.
        settings_file, host, job, job_gpus, site_status = [*arguments, "", "", ""][:5]
        given = IdSet.coerce(job_gpus if _GPU_INDEXES.fullmatch(job_gpus) else "", MAX_GPUS)
        site_failed = site_status not in ("", "0")
        return Hook(HookSettings.load(settings_file), host, job, site_failed).run(given)
    except Exception as error:
        cause = error if isinstance(error, RverifyError) else repr(error)
        log(f"rverify could not check this node, and drains nothing: {cause}")
        return 0


class Hook:
    """One run of the health check or the Prolog.

    Args:
        settings: what `slurm install` stored.
        host: the node's name in Slurm.
        job: the job's id in the Prolog, and empty in the health check.
        site_failed: the site's own script has failed. The node is then not resumed, and the job not requeued.
    """

    def __init__(self, settings: HookSettings, host: str, job: str, site_failed: bool) -> None:
        self._controller = Controller(settings)
        self._conf = SlurmConf(settings.conf)
        if host not in self._conf.nodes or not _SAFE_HOST.fullmatch(host):
            raise InputError(f"{host!r} is not a node in {self._conf.path}")
        self._settings = settings
        self._host = host
        self._job = job
        self._site_failed = site_failed
        self._files = NodeFiles(settings.state_dir, host)
        self._errors = ErrorRecord(writes_files=True)
        self._drained_errors = DrainedErrors(self._files, self._errors)

    def run(self, given: IdSet) -> int:
        """Check the node. Return JOB_MUST_NOT_RUN if the job cannot use a GPU that it was `given`, by Slurm's index."""
        with self._files.locked(self._controller.seconds_to_wait):
            if given:
                note_job(self._files, self._job, given)
            self._clear_repaired_errors()
        check = self._check_and_act()
        unusable = given & check.unusable
        if unusable and self._settings.drain:
            gpus = named_ids("GPU", check.config.ids_at(unusable))
            self._log(f"job {self._job} was given {gpus}, so it does not start. {self._requeue_job()}")
            return JOB_MUST_NOT_RUN

        # The TaskProlog then need not parse XML or query a driver for each task.
        table = task_table(check.config, nic_choice(self._settings, check.config))
        self._files.write("json", json.dumps(table))
        if not (self._job or self._settings.topology or check.findings or check.doubts):
            check.save_as_last_healthy()
        return 0

    def _clear_repaired_errors(self) -> None:
        if self._drained_errors.clear_if_resumed(lambda: self._node().is_in_service):
            self._log("was resumed, so the GPU errors that it was drained for count no longer")
            cards = FailedCards(self._files)
            cards.note_resume(time.time())
            cards.save()

    def _check_and_act(self) -> NodeCheck:
        """Query the drivers, and drain or resume the node by what they say."""
        asked_at = time.time()
        reports = query_drivers(self._errors, seconds_for_drivers(self._files, self._settings.timeout))
        config = node_config(self._conf, self._host, self._settings.topology, reports)
        with self._files.locked(self._controller.seconds_to_wait):
            check = NodeCheck(config, reports, self._files, asked_at)
            cards = FailedCards(self._files)
            if check.findings and self._settings.drain:
                self._drain(check, cards)
            elif check.findings:
                self._record_and_log(check, cards)
            elif check.doubts:
                self._log(f"neither drained nor resumed on this: {' '.join(check.doubts)}")
            elif not cards.has_fault_since(asked_at):  # a hook that asked after this one knows better
                cards.note_sound(asked_at)
                with contextlib.suppress(UnavailableError):  # the next hook asks again
                    self._resume(check, cards)
            cards.save()
        return check

    def _record_and_log(self, check: NodeCheck, cards: FailedCards) -> None:
        """Record the cards that have failed and the jobs that held them, and log those with the findings."""
        find_holders = partial(gpu_holders, self._controller, check.config, self._files, self._job)
        cards.note_faults(check.failed_cards, find_holders)
        self._log(f"{REASON_PREFIX}{' '.join(check.findings)} {cards.describe()}".strip())

    def _drain(self, check: NodeCheck, cards: FailedCards) -> None:
        """Log the findings, and drain the node for them."""
        try:
            node = self._node()
        except UnavailableError as error:  # the Prolog must stop its job all the same
            self._record_and_log(check, cards)
            self._log(f"could not be drained: {error}")
            return
        cards.catch_up(node, check.asked_at)
        stays_out = STAYS_OUT in node.our_reason or cards.failed_again(check.failed_cards, check.asked_at)
        self._record_and_log(check, cards)
        ending = cards.describe(_MAX_JOBS_IN_REASON)
        if stays_out:
            self._log(STAYS_OUT)
            ending += f" {STAYS_OUT}"
        try:
            is_our_drain = node.drain(" ".join(check.findings), ending)
        except UnavailableError as error:
            self._log(f"could not be drained: {error}")
            return
        self._drained_errors.note(is_our_drain)
        if is_our_drain:
            cards.note_drain()

    def _resume(self, check: NodeCheck, cards: FailedCards) -> None:
        """Resume a sound node that the hooks have drained, or note that an admin has. Only the health check resumes."""
        if not self._settings.drain:
            cards.note_resume(check.asked_at)
            return
        if self._job and not cards.are_out:
            return  # the usual Prolog has nothing to note, and so does not call the controller
        node = self._node()
        cards.catch_up(node, check.asked_at)
        if STAYS_OUT in node.our_reason:
            self._log(f"is sound now, and stays drained. {STAYS_OUT}")
        elif any(driver_finding(vendor) in node.our_reason for vendor in check.silent_vendors):
            self._log("stays drained, since the driver that failed has not answered yet")
        elif not (self._job or self._site_failed) and node.resume():
            self._log("is sound again, and takes jobs")
            cards.note_resume(time.time())

    def _requeue_job(self) -> str:
        """Requeue the job, unless it is the site's to hold. Return what becomes of it."""
        if self._site_failed:
            return "The site's own Prolog has failed too, so the job is left to Slurm."
        return requeue(self._controller, self._job, is_forced=self._conf.has("prologflags", "forcerequeueonfail"))

    def _node(self) -> NodeState:
        return NodeState(self._host, self._controller)

    def _log(self, message: str) -> None:
        log(f"{self._host}: {message}")
