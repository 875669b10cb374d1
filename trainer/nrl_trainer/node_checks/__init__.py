"""The checks that a worker process makes of its own node before it loads a model: imports, devices and the network."""
