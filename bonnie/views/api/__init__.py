"""The routes below `/bonnie/v1`. They translate HTTP, and `bonnie.api` does the work."""
