"""The fake disk: files in memory, their faults, and the recordings that feed the crash model."""
