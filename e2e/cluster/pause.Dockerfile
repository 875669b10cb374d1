FROM scratch
COPY busybox /sleep
ENTRYPOINT ["/sleep", "inf"]
