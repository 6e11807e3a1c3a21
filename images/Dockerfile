# One target per stage, and the controller. `make images` builds them all.
#
#   core ─┬─ score, controller
#         └─ text ─┬─ prepare, curate
#                  └─ cuda or cpu ── the stages that load the model
#
# lessjob itself is the last layer of each, so a new version of it pulls no dependency again.

# Python 3.11 or later, with venv. The cuda variant also needs apt.
ARG BASE=python:3.11-slim
# Any image with Helm at /usr/bin/helm.
ARG HELM_IMAGE=alpine/helm:4.2.0
# The model stages' build of torch: cuda or cpu.
ARG VARIANT=cuda

FROM ${HELM_IMAGE} AS helm

# Each layer's dependencies, from pyproject.toml. An edit there rebuilds only the layers whose list it changes.
FROM ${BASE} AS requirements
COPY pyproject.toml /source/
COPY images/requirements.py /source/images/
RUN mkdir /requirements && python /source/images/requirements.py /requirements

FROM ${BASE} AS core
# Under a read-only root, and a user without a passwd entry, everything that is written goes to /tmp.
ENV PATH=/opt/lessjob/bin:/opt/venv/bin:$PATH PYTHONPATH=/opt/lessjob PYTHONUNBUFFERED=1 \
    USER=lessjob HOME=/tmp HF_HUB_DISABLE_TELEMETRY=1 \
    PIP_CONSTRAINT=/opt/constraints.txt PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY constraints.txt /opt/constraints.txt
COPY --from=requirements /requirements/core.txt /opt/
RUN python -m venv /opt/venv && pip install -r /opt/core.txt
ENTRYPOINT ["lessjob"]

FROM core AS text
COPY --from=requirements /requirements/text.txt /opt/
RUN pip install -r /opt/text.txt

FROM text AS cpu
# PyTorch's index of CPU wheels. Without it pip takes its usual build, which on Linux is several GB larger.
ARG TORCH_CPU_INDEX
COPY --from=requirements /requirements/model.txt /opt/
RUN pip install --no-deps ${TORCH_CPU_INDEX:+--index-url "$TORCH_CPU_INDEX"} torch && \
    pip install -r /opt/model.txt

# torch's wheels bring CUDA's libraries, and the node brings the driver.
FROM text AS cuda
# At run time, Triton compiles a launcher for each kernel, and Inductor any code for the host.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ libc6-dev && rm -rf /var/lib/apt/lists
COPY images/cuda-constraints.txt images/check_cuda.py /opt/
COPY --from=requirements /requirements/model.txt /requirements/cuda.txt /opt/
RUN pip install --constraint /opt/cuda-constraints.txt -r /opt/model.txt -r /opt/cuda.txt && \
    python /opt/check_cuda.py
# The charts move the cache to modelCache. It holds which of a kernel's variants is fastest, too.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/tmp/triton TRITON_CACHE_AUTOTUNING=1

FROM core AS builder
RUN pip install hatchling
COPY pyproject.toml hatch_build.py README.md /source/
COPY charts /source/charts
COPY jobs /source/jobs
COPY lessjob /source/lessjob
RUN pip install --no-deps --no-build-isolation --target /opt/lessjob /source

# What a stage's image is, by the `image` of its entry in the table of stages.
FROM core AS lessjob-core
COPY --from=builder /opt/lessjob /opt/lessjob
USER 10001:10001

FROM text AS lessjob-text
# Or transformers begins every log by saying that torch is missing.
ENV TRANSFORMERS_NO_ADVISORY_WARNINGS=1
COPY --from=builder /opt/lessjob /opt/lessjob
USER 10001:10001

FROM ${VARIANT} AS lessjob-model
COPY --from=builder /opt/lessjob /opt/lessjob
USER 10001:10001

FROM text AS curate
ENV TRANSFORMERS_NO_ADVISORY_WARNINGS=1
COPY --from=builder /opt/lessjob /opt/lessjob
USER 10001:10001
CMD ["stage", "curate", "/etc/lessjob/job.json"]

FROM core AS controller
COPY --from=requirements /requirements/controller.txt /opt/
RUN pip install -r /opt/controller.txt
COPY --from=helm /usr/bin/helm /usr/local/bin/helm
COPY --from=builder /opt/lessjob /opt/lessjob
USER 10001:10001
CMD ["run", "/etc/lessjob/job.json", "--on", "kubernetes"]

# The stages of a ranking. Written by `make generate`.

FROM lessjob-text AS prepare
CMD ["stage", "prepare", "/etc/lessjob/job.json"]

FROM lessjob-model AS warmup
CMD ["stage", "warmup", "/etc/lessjob/job.json"]

FROM lessjob-model AS gradients
CMD ["stage", "gradients", "/etc/lessjob/job.json"]

FROM lessjob-model AS targets
CMD ["stage", "targets", "/etc/lessjob/job.json"]

FROM lessjob-model AS activations
CMD ["stage", "activations", "/etc/lessjob/job.json"]

FROM lessjob-core AS score
CMD ["stage", "score", "/etc/lessjob/job.json"]

FROM lessjob-model AS explain
CMD ["stage", "explain", "/etc/lessjob/job.json"]

FROM lessjob-model AS evaluate
CMD ["stage", "evaluate", "/etc/lessjob/job.json"]
