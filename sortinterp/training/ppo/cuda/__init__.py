"""The fused CUDA kernel for PPO: its source, its memory, the device that runs it, and the check at first use."""
