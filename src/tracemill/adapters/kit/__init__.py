"""The parts that adapters share."""
