# Stands in for the trainer's image of 9 GB. The cluster mounts the checkout, its .venv and its interpreter into it.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}
# A checkout may be below /root.
RUN useradd --uid 1000 --create-home nrl && chmod 755 /root
USER 1000:1000
