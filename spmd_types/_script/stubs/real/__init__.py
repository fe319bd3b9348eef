"""What real ranks add to the stand-ins, so that a script computes what it would on GPUs."""
