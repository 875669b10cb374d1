"""`python -m nrl_trainer.serving.vllm_server MODEL …` is `vllm serve MODEL …`, with our kernels on a CPU."""

import os
import sys

CPU_VARIABLE = "NRL_SERVE_ON_CPU"

# vLLM's engine process imports this module anew, and needs the kernels too.
if os.environ.get(CPU_VARIABLE):
    from nrl_trainer.engines.vllm.cpu import patches

    patches.install()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv.insert(1, "serve")
    main()
