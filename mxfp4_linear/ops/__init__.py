"""The torch ops, one to a file, with what prepares them: packing, warming and verifying."""
