"""The interface and the base class that all six detectors share."""
