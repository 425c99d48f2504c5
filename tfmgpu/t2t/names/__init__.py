"""What stands in for tensor2tensor's modules. Each offers the names in its `__all__`."""
