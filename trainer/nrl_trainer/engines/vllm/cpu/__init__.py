"""Lets vLLM's CUDA wheel run on a CPU, by giving it PyTorch versions of the C++ kernels that the wheel lacks.

The scheduler, the caches, the models and the weight loaders stay vLLM's own. A GPU run never imports this package.
"""
