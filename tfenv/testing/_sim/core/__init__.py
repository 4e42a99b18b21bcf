"""The scheduler and its parts: who runs, who waits, and when time moves."""
