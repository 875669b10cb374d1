from tests import simulated_gpu

collect_ignore_glob = [] if simulated_gpu.is_active() else ["test_*.py"]
