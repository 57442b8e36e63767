"""What every native backend shares: the C ABI (`abi.h`), its loader, and the ninja builder."""
