"""The sidecar of the head pod. It needs no Kubernetes credentials, and works beside any trainer image."""
