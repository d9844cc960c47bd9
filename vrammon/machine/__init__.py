"""Reads PCI, amdgpu, KFD, nvidia-smi, meminfo and processes under a root. What cannot be read is unknown."""
