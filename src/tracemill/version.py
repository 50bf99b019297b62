__version__ = "0.3.0"

# The layout of a built folder. Raise it only together with a tested migration.
FORMAT_VERSION = 2
