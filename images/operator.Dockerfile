# The operator, the reporter and the log reader. Build from the repository's root.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

COPY requirements/operator.txt /tmp/
RUN useradd --uid 1000 --create-home nrl && python -m pip install --no-deps --requirement /tmp/operator.txt

COPY . /tmp/nrl
RUN python -m pip install --no-deps /tmp/nrl && rm -r /tmp/nrl

USER 1000:1000
CMD ["python", "-m", "nrl_operator"]
RUN python -c "import nrl_operator.__main__, nrl_operator.reporter.__main__"
