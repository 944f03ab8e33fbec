"""What the families' recipes share. The loop that runs them is in `visionkern.train`."""
