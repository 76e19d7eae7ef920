"""`build-ck --kernels`: compiles Composable Kernel's forward kernels for the device alone, with no wheel."""
