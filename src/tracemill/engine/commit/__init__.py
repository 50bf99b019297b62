"""Replacing an output folder in one step, locally or on S3."""
