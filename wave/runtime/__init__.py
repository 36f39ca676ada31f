"""What launches on every target share: sizes and strides, results' memory, and the launcher's interface."""
