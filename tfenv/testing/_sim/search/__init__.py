"""Chooses schedules, shrinks one that failed, and encodes it for a replay."""
