"""`gpubus dashboard`. Pages are drawn here, and a small script swaps in the parts that change."""
