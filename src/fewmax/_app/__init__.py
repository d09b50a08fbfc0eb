"""What both commands share: signals, settings, devices. Only `devices` imports torch."""
