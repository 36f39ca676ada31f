"""What only Vulkan needs."""
