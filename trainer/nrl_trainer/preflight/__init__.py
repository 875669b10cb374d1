"""Checks a run before it takes any GPU, and builds its `RunInputs`. Start at `checks.py`.

    checks.check_run
      |- image, libraries         the installed packages
      |- rewards, auxiliary       the user's rewards and their auxiliary models
      |- storage, storage_probe   the run directory, the buffer and the checkpoint to resume from
      |- data                     each data set
      |- settings                 the fields that only the trainer can judge
      `- model, parallelism       the policy and the critic, and from their sizes the memory that the run needs:
                                  *_footprint estimates it, and gpu_memory and host_memory compare it with the pods'

No module here imports a heavy library until it has to, since that library may be what is broken.
"""
