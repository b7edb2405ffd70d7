"""From a video as it was sent to the frames that its plan names."""
