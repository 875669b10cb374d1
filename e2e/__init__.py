"""Tests on a real local cluster, with the real KubeRay and our chart."""
