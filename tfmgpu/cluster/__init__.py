"""Finding the cluster that a process belongs to, and starting one on this host.

Nothing here imports TensorFlow.
"""

from tfmgpu.cluster.discovery import Cluster, find_cluster
from tfmgpu.cluster.launcher import launch

__all__ = ["Cluster", "find_cluster", "launch"]
