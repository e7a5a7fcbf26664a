"""Peak figures of the devices that `doctor --device` knows. They are the planner's, under its names."""

from typing import NamedTuple


class Sheet(NamedTuple):
    backend: str
    tflops: float  # dense, at 16 bits
    pair_gb_s: float  # one way, between two devices of a host
    network_gbps: float  # of one device's adapter
    over_pcie: bool = False


SHEETS = {
    "a100-pcie-40gb": Sheet("nccl", 312, 32, 50, over_pcie=True),
    "a100-pcie-80gb": Sheet("nccl", 312, 32, 50, over_pcie=True),
    "a100-sxm-40gb": Sheet("nccl", 312, 300, 200),
    "a100-sxm-80gb": Sheet("nccl", 312, 300, 200),
    "a800-sxm-80gb": Sheet("nccl", 312, 200, 200),
    "ascend-910b1": Sheet("hccl", 363.7, 28, 200),
    "ascend-910b2": Sheet("hccl", 353.9, 28, 200),
    "ascend-910b3": Sheet("hccl", 294.9, 28, 200),
    "ascend-910b4-64gb": Sheet("hccl", 245.8, 28, 200),
    "ascend-910b4": Sheet("hccl", 245.8, 28, 200),
    "ascend-a3": Sheet("hccl", 353.9, 196, 200),
    "b200-sxm-180gb": Sheet("nccl", 2250, 900, 400),
    "b300-sxm-270gb": Sheet("nccl", 2250, 900, 800),
    "gb200-nvl72-186gb": Sheet("nccl", 2450, 900, 400),
    "gb300-nvl72-279gb": Sheet("nccl", 2450, 900, 800),
    "gh200-96gb": Sheet("nccl", 989, 150, 200),
    "h100-nvl-94gb": Sheet("nccl", 835, 64, 100, over_pcie=True),
    "h100-pcie-80gb": Sheet("nccl", 756, 64, 100, over_pcie=True),
    "h100-sxm-80gb": Sheet("nccl", 989, 450, 400),
    "h100-sxm-96gb-hbm2e": Sheet("nccl", 989, 450, 400),
    "h20-sxm-141gb": Sheet("nccl", 148, 450, 200),
    "h20-sxm-96gb": Sheet("nccl", 148, 450, 200),
    "h200-sxm-141gb": Sheet("nccl", 989, 450, 400),
    "h800-sxm-80gb": Sheet("nccl", 989, 200, 400),
}
