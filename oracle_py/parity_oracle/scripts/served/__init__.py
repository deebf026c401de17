"""What a server is asked, and the pass that goes over its answers."""
