"""One forward pass: which backend each attention call goes to, and what that takes."""
