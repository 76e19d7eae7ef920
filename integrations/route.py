"""A choice of backend, and a way to send another library's SDPA calls to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..attention_backends.function.public import attention_by, check_request
from ..attention_backends.plan import Request


class Route(NamedTuple):
    """The keywords of `attention_pack.attention` that say how it runs."""

    backend: str
    strict: bool = False
    max_error: float | None = None
    density: float | None = None

    def checked(self) -> Route:
        check_request(self.backend, self.max_error, self.density)
        return self

    def attend(self, *args: Any, **kwargs: Any) -> Any:
        """Outside a guarded pass it waits for the output, so that no NaN reaches the model."""
        backend, strict, max_error, density = self
        return attention_by(Request(backend, strict, None, False, max_error, density, waits=True), *args, **kwargs)


class Redirected(TorchFunctionMode):
    """Inside `with`, this thread's calls of scaled_dot_product_attention take the route."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self.route = route

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.route.attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))
