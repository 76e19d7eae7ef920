"""The public function, also under torch.compile."""
