"""The `kubernetes` section, which ranking jobs and curation files share."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from lessjob.job.base import Count, Section, Whole, one_of
from lessjob.stages import STAGE_NAMES

CONTROLLER, CURATE = "controller", "curate"
COMPONENTS = (*STAGE_NAMES, CURATE, CONTROLLER)  # everything that has an image and pods

Component = Annotated[str, Field(json_schema_extra={"enum": [*COMPONENTS]}), one_of(COMPONENTS, "stage")]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


class Resources(Section):
    requests: dict[str, str] | None = None
    """What a pod is sure to get, such as `cpu`, `memory` and `ephemeral-storage`."""
    limits: dict[str, str] | None = None
    """What a pod may not exceed."""


class SecretKey(Section):
    secret: ObjectName
    """The name of a Secret."""
    key: str = "token"
    """The key in it."""


class Pods(Section):
    """What can be set for every stage, and again for one."""

    resources: Resources | None = None
    """Requests and limits, apart from GPUs. A resource that has neither is requested as `plan` shows it."""
    node_selector: dict[str, str] | None = None
    """Labels that a node must have."""
    tolerations: list[dict[str, JsonValue]] | None = None
    """As in a pod's spec. A pod with GPUs also tolerates the taint that is named after them."""
    affinity: dict[str, JsonValue] | None = None
    """As in a pod's spec."""
    priority_class: ObjectName | None = None
    """The name of a PriorityClass."""
    runtime_class: ObjectName | None = None
    """The name of a RuntimeClass, such as `nvidia`, where nodes need one to give a pod its GPUs."""
    queue: ObjectName | None = None
    """The Kueue LocalQueue that admits the Jobs."""
    service_account: ObjectName | None = None
    """An existing ServiceAccount, such as one that is bound to a cloud identity."""
    secrets: list[ObjectName] | None = None
    """Existing Secrets whose keys become environment variables, such as `AWS_ACCESS_KEY_ID`."""
    hf_token: SecretKey | None = None
    """Where the Hugging Face token is."""
    env: dict[str, str] | None = None
    """Environment variables that are no secret, such as `AWS_ENDPOINT_URL`."""
    model_cache: ObjectName | None = None
    """An existing PersistentVolumeClaim for downloaded models and compiled kernels. Without it, each pod
    makes its own."""
    labels: dict[str, str] | None = None
    """More labels for the Jobs and their pods."""
    annotations: dict[str, str] | None = None
    """Annotations for the pods."""
    parallelism: Count | None = None
    """The most pods of a stage at once."""
    retries: Annotated[Whole, Field(le=1000)] | None = None
    """How often a failed index is tried again. Evictions and preemptions don't count."""
    deadline_seconds: Count | None = None
    """A stage fails once it has taken this long."""
    ttl_seconds: Annotated[Count, Field(ge=60)] | None = None
    """How long a finished Job, and its pods' logs, are kept."""


class StagePods(Pods):
    image: str | None = None
    """A whole image reference, in place of the one made from `registry` and `tag`."""
    gpus: Whole | None = None
    """GPUs per pod. For the `cuda` variant of a model stage, by default as many as hold the model."""


class Kubernetes(Pods):
    registry: str | None = None
    """Where the images are: each is `<registry>/lessjob-<stage>:<tag>`."""
    tag: str | None = None
    """The images' tag. By default, lessjob's version."""
    variant: Literal["cuda", "cpu"] = "cuda"
    """Which images the model stages use. `cpu` adds `-cpu` to their tag."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    """When a node pulls an image."""
    pull_secrets: list[ObjectName] | None = None
    """Existing Secrets with the registry's credentials."""
    namespace: ObjectName | None = None
    """The namespace of the Jobs. By default, that of the current context."""
    gpu_resource: str = "nvidia.com/gpu"
    """The name under which nodes offer GPUs."""
    user: Count | None = None
    """The user and group id of every pod. By default 10001, or on OpenShift one that the cluster chooses."""
    parallelism: Count = 4
    """The most pods of a stage at once. A curation's shards all run at once."""
    retries: Annotated[Whole, Field(le=1000)] = 3
    """How often a failed index is tried again. Evictions and preemptions don't count."""
    ttl_seconds: Annotated[Count, Field(ge=60)] = 86_400
    """How long a finished Job, and its pods' logs, are kept."""
    model_stages: StagePods | None = None
    """Settings for every stage that loads the model."""
    stages: dict[Component, StagePods] | None = None
    """Settings for single stages, by name. Mappings are merged into those above; anything else replaces them.
    `controller` is the pod of a detached run, which doesn't inherit `queue` or `deadlineSeconds`."""

    def list_env_names(self) -> set[str]:
        """List the variables that `env` sets, at any level."""
        levels = (self, self.model_stages, *(self.stages or {}).values())
        return {name for level in levels if level for name in level.env or ()}

    def of_stage(self, stage: str) -> dict[str, Any]:
        """The settings that can reach a stage's pods. The controller passes on those of every stage."""
        values = self.model_dump(mode="json", exclude_none=True, exclude={"namespace"})
        if stage != CONTROLLER:
            values["stages"] = values.get("stages", {}).get(stage)
        return values
