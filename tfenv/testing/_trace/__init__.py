"""Records what real programs do to a real folder, with strace, for the crash model."""
