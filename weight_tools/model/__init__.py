"""What each of a checkpoint's tensors is to its model, and which of them go into MXFP4."""
