"""On each rank: writing down what the script computes, sends and updates."""
