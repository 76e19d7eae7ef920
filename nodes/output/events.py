"""Messages from a running workflow to the browser."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

RAN = "attention_pack.ran"
ALWAYS_ON_RAN = "attention_pack.always_on"
CAPTURED = "attention_pack.captured"
GUARD = "attention_pack.guard"
RESULTS = "attention_pack.results"
BUSY = "attention_pack.busy"
OUTPUT = "output"  # no event: what a node of the pack has to show of its own work

keeper: Callable[[str, dict[str, Any], Any], None] | None = None  # of the running workflow, where that is followed


def prompt_server() -> Any:
    """ComfyUI's PromptServer, or None where ComfyUI is used as a library."""
    server_class = getattr(sys.modules.get("server"), "PromptServer", None)
    return getattr(server_class, "instance", None)


def prompt_id() -> str | None:
    return getattr(prompt_server(), "last_prompt_id", None)


def keep(kind: str, result: dict[str, Any], selection: Any = None) -> None:
    """File a result under the node that is running, so that it is given again whenever that node is cached."""
    if keeper:
        keeper(kind, result, selection)


def send(event: str, payload: dict[str, Any]) -> None:
    """To the client that queued the running prompt; to every client if it gave no id."""
    if server := prompt_server():
        server.send_sync(event, payload, server.client_id)
