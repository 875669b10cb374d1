"""The programs behind `kubectl nrl serve` and `kubectl nrl export`, which each run as the `entrypoint` of an RLRun.

__main__      Takes the command in the head pod, and carries it out in the worker pod.
export        Writes a checkpoint as a model: to a folder, a bucket or the hub.
server        Converts a checkpoint, and starts vllm_server on it.
probe         Gives the plugin the key, once the server answers.
"""
