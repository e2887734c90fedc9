"""Execution targets: the CPU and the GPU back ends that compile and launch kernels."""
