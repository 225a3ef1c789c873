"""What `MXFP4Linear` and `MXFP4Experts` are built from."""
