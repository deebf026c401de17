"""What the device is judged against: XLA's CPU back end. Nothing here knows of IREE."""
