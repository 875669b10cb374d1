# Stands in for a task's own image: it has Python and a file of its own, and declares that it runs as root.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}
RUN echo task > /task
USER root
WORKDIR /root
