"""Tables that grow, are shared with other layers, or have retired classes."""
