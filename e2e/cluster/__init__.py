"""The local cluster for the demo and the tests: two real nodes, the real KubeRay, and our chart."""
