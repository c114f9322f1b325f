"""The evolution methods, one file each, and the interface through which any algorithm meets the training loop."""
