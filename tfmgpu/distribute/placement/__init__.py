"""Putting single layers on devices."""
