"""The node agent, a small Ray actor in each worker pod, and the driver's handle on all of them."""
