"""Follow one release's Job: say what holds it up, and clear away the pods that Kubernetes won't."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NoReturn

from lessjob.errors import FatalError, LessjobError
from lessjob.log import log, resumed, waiting
from lessjob.runners.kubernetes import diagnosis
from lessjob.runners.kubernetes.cluster import Object, RefusedError
from lessjob.runners.kubernetes.diagnosis import Failure, Wait
from lessjob.runners.kubernetes.releases import SETTLING_SECONDS, HelmRelease, Releases

BROKEN_SECONDS = 600  # a pod that can't start still holds its GPUs
LOGS_SECONDS = 20  # how often the log of one working pod is read, for what it is waiting for

State = Literal["waiting", "running", "complete", "failed", "gone"]


class Follower:
    def __init__(self, releases: Releases, release: HelmRelease, name_of: Callable[[int], str]) -> None:
        self._releases, self._cluster = releases, releases.cluster
        self.release, self._name_of = release, name_of
        self.running: set[int] = set()  # the stage's indexes that have a pod at work
        self._verdict: Object = {}
        self._failures: dict[str, tuple[str, Failure]] = {}  # by pod uid, oldest first
        self._cleared: set[tuple[str, bool]] = set()
        self._waits: list[Wait] = []
        self._relayed: list[Wait] = []
        self._turn, self._logs_due = 0, time.monotonic() + LOGS_SECONDS
        self._missing_since: float | None = None
        self._broken_since: float | None = None

    def look(self) -> State:
        """Ask the cluster once, and log whatever is news."""
        self.running = set()
        if not (job := self._releases.job(self.release)):
            self._missing_since = self._missing_since or time.monotonic()
            return "gone" if time.monotonic() - self._missing_since > SETTLING_SECONDS else "waiting"
        self._missing_since = None
        pods = self._cluster.pods_of(job)
        self._note_failures(job, pods)
        self._clear(pods)
        if diagnosis.is_over(job):
            self.forget_waits()
            self._verdict = diagnosis.verdict_against(job) or {}
            return "failed" if self._verdict else "complete"
        working = list(filter(diagnosis.is_working, pods))
        self.running = {diagnosis.unit_index(job, pod) for pod in working}
        self._note_waits(diagnosis.waits(self._cluster, job, pods) + self._inside(working))
        return "running" if self.running else "waiting"

    def forget_waits(self) -> None:
        self._note_waits([])

    def fail(self, state: State) -> NoReturn:
        """Raise the error that explains a Job that is `failed` or `gone`."""
        name, stage = self.release.name, self.release.stage
        if state == "gone":  # fatal, or a detached controller would start again and undo that
            raise FatalError(
                f"The release {name} was removed, by `lessjob stop` or by a run with other settings. "
                "Committed work is safe; run again to continue."
            )
        if self._verdict.get("reason") == "DeadlineExceeded":
            raise FatalError(f"{stage} passed kubernetes.deadlineSeconds. Run again to continue from there.")
        units = {failure: unit for unit, failure in self._failures.values()}
        failure = diagnosis.most_telling([*units] or [Failure(f"failed: {self._verdict.get('message')}")])
        unit = units.get(failure, stage)
        if failure.fatal:
            raise FatalError(f"{unit} {failure.cause}")
        raise LessjobError(
            f"{unit} {failure.cause}\nIts retries are used up. Committed work is safe; run again to continue."
        )

    def _note_failures(self, job: Object, pods: list[Object]) -> None:
        for pod in pods:
            if diagnosis.has_failed(pod) and (uid := pod["metadata"]["uid"]) not in self._failures:
                unit = f"a pod of {self._name_of(diagnosis.unit_index(job, pod))}"
                failure = diagnosis.failure(self._cluster, pod)
                self._failures[uid] = unit, failure
                if not failure.fatal:  # that one is about to be raised
                    log.warning(f"{unit} {failure.cause}", pod=pod["metadata"]["name"])
                evictions = sum(u == unit and f.crowding for u, f in self._failures.values())
                if failure.crowding and evictions > job["spec"]["backoffLimitPerIndex"]:
                    self._releases.remove(self.release.name)
                    raise FatalError(
                        f"{unit} {failure.cause}\nIts retries are used up, so its Job was removed. "
                        "Committed work is safe."
                    )

    def _clear(self, pods: list[Object]) -> None:
        """If a stranded pod is alive after all, the commit protocol makes its twin harmless."""
        for pod in pods:
            name, is_stranded = pod["metadata"]["name"], diagnosis.is_stranded(pod)
            is_lingering = diagnosis.is_lingering(pod) and "deletionTimestamp" not in pod["metadata"]
            step = pod["metadata"]["uid"], is_stranded  # a lingering one may be stranded later
            if (is_stranded or is_lingering) and step not in self._cleared:
                self._cleared.add(step)
                why = "its node is lost" if is_stranded else "only a sidecar keeps it running"
                try:
                    self._cluster.abandon(pod) if is_stranded else self._cluster.delete("pod", name)
                    log.warning(f"removed a pod of {self.release.stage}, as {why}", pod=name)
                except RefusedError as error:
                    log.warning(f"can't remove a pod, though {why}", pod=name, because=str(error))

    def _inside(self, working: list[Object]) -> list[Wait]:
        """What the pods are waiting for. They are asked in turn, but one that is waiting is asked again."""
        if not working:
            self._relayed = []
        elif time.monotonic() >= self._logs_due:
            self._turn += not self._relayed
            found = diagnosis.own_waits(self._cluster, working[self._turn % len(working)])
            self._relayed = [replace(wait, cause=f"a pod is {wait.cause}") for wait in found]
            self._logs_due = time.monotonic() + LOGS_SECONDS
        return self._relayed

    def _note_waits(self, waits: list[Wait]) -> None:
        stage = self.release.stage
        if waits and set(waits) != set(self._waits):
            causes = "; ".join(wait.cause for wait in waits[:3])
            waiting(self.release.name, f"{stage} is waiting: {causes}", min(wait.since for wait in waits))
        elif self._waits and not waits:
            resumed(self.release.name, f"{stage} is no longer waiting")
        self._waits = waits
        broken = [wait for wait in waits if wait.broken]
        if self.running or not broken:
            self._broken_since = None
            return
        self._broken_since = self._broken_since or time.monotonic()
        if time.monotonic() - self._broken_since > BROKEN_SECONDS:
            self._releases.remove(self.release.name)
            raise FatalError(f"{stage} never started, so its Job was removed: {broken[0].cause}.")
