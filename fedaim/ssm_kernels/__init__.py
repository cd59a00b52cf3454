"""The selective scan of Mamba (Gu and Dao, 2023), for CPUs and GPUs, with nothing to compile at install."""

from fedaim.ssm_kernels.interface import selective_scan_fn

__all__ = ["selective_scan_fn"]
