"""Everything that knows ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from . import events


class AttentionPackExtension(ComfyExtension):
    async def on_load(self) -> None:
        if server := events.prompt_server():
            from .routes import add_routes

            add_routes(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        from .benchmark import AttentionPackBenchmark
        from .capture import AttentionPackCapture
        from .doctor import AttentionPackDoctor
        from .selector import AttentionPackSelector

        return [AttentionPackSelector, AttentionPackBenchmark, AttentionPackCapture, AttentionPackDoctor]
