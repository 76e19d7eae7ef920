"""The ways in from Python: the public function, also under torch.compile, and the tools' unguarded launch."""
