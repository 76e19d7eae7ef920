"""Everything that knows ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .output import events


class AttentionPackExtension(ComfyExtension):
    async def on_load(self) -> None:
        from .settings import always_on_setting

        if server := events.prompt_server():
            from .runs.following import follow_workflows
            from .server.routes import add_routes

            add_routes(server)
            follow_workflows()
        else:
            always_on_setting.apply_for_good()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        from . import raylight
        from .benchmark import AttentionPackBenchmark
        from .capture import AttentionPackCapture
        from .doctor import AttentionPackDoctor
        from .encoder_selectors import AttentionPackTextEncoderSelector, AttentionPackVAESelector
        from .selector import AttentionPackSelector

        return [
            AttentionPackSelector,
            AttentionPackVAESelector,
            AttentionPackTextEncoderSelector,
            AttentionPackBenchmark,
            AttentionPackCapture,
            AttentionPackDoctor,
            *([raylight.AttentionPackRaylightSelector] if raylight.is_installed() else []),
        ]
