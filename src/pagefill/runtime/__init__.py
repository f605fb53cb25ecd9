"""Runs a checked call: dispatch, what a batch keeps, the gather path and the torch operators."""
