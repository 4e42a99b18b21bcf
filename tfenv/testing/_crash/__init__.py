"""The crash model: from a journal of changes to what a power cut could leave, and why."""
