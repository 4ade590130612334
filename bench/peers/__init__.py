"""What gpuanom is compared with: other libraries at their best settings, and the machine's ceilings."""
