"""The routes behind the sidebar panel and the nodes' displays. None takes a path, a command or an option."""

from __future__ import annotations

import asyncio
import dataclasses
import json
from typing import Any

import torch
from aiohttp import web

import comfy.model_management

from ...attention_backends import status
from ...attention_backends.names import BACKEND_NAMES
from ...system import gpu
from ...system.fingerprint import fingerprint
from ...tools.tuning import job as tuning_job
from ...tools.tuning.journal import Journal
from ..runs import following, record
from ..settings import always_on_setting, sage_setting
from . import input_checks

PREFIX = "/attention_pack"
MOST_INPUT_BYTES = 2**16


def add_routes(server: Any) -> None:
    """Serve the pack's routes on ComfyUI's PromptServer, which also offers each under /api."""

    @server.routes.get(f"{PREFIX}/status")
    async def get_status(_: web.Request) -> web.Response:
        # The first call imports Triton and every optional backend, which must not stall the server.
        return web.json_response(await asyncio.to_thread(machine_status))

    @server.routes.post(PREFIX + "/backends/{name}/restore")
    async def restore_backend(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in BACKEND_NAMES:
            return _refuse(404, f"There is no such backend. Choose one of: {', '.join(BACKEND_NAMES)}.")
        restored = sum([await asyncio.to_thread(status.restore, device, name) for device in _devices()])
        return web.json_response({"restored": restored})

    @server.routes.post(PREFIX + "/check/{node}")
    async def check_inputs(request: web.Request) -> web.Response:
        node_type = request.match_info["node"]
        if node_type not in input_checks.CHECKS:
            return _refuse(404, f"There is no such node. Choose one of: {', '.join(input_checks.CHECKS)}.")
        if request.content_length is None or request.content_length > MOST_INPUT_BYTES:
            return _refuse(413, f"Send the inputs with their length, in at most {MOST_INPUT_BYTES} bytes.")
        try:
            inputs = {**json.loads(await request.read())}
        except (ValueError, TypeError, RecursionError):
            return _refuse(400, "Send the inputs as one JSON object, by name.")
        return web.json_response(input_checks.answer(node_type, inputs))

    @server.routes.get(f"{PREFIX}/always_on")
    async def get_always_on(_: web.Request) -> web.Response:
        run = following.last_under_setting
        last = {"last_run": run and run.for_panel(), "running": bool(run and not run.ended)}
        return web.json_response(always_on_setting.describe() | last)

    @server.routes.get(f"{PREFIX}/sage")
    async def get_sage(_: web.Request) -> web.Response:
        return web.json_response(sage_setting.describe())

    @server.routes.get(PREFIX + "/results/{prompt_id}")
    async def get_results(request: web.Request) -> web.Response:
        prompt_id = request.match_info["prompt_id"]
        queued = any(
            item[1] == prompt_id for items in server.prompt_queue.get_current_queue_volatile() for item in items
        )
        if run := record.find(prompt_id):
            return web.json_response(run.for_nodes())
        return web.json_response({"prompt_id": prompt_id, "revision": 0, "ended": not queued, "nodes": {}})

    @server.routes.get(f"{PREFIX}/tune")
    async def get_tuning(_: web.Request) -> web.Response:
        return web.json_response(tuning_job.status())

    @server.routes.post(f"{PREFIX}/tune/start")
    async def start_tuning(_: web.Request) -> web.Response:
        if server.prompt_queue.get_tasks_remaining():
            return _refuse(409, "A workflow is running, which would spoil the timings. Tune when the queue is empty.")
        if tuning_job.start(*_devices()):
            server.prompt_queue.set_flag("unload_models", True)  # The tuner's process needs the GPU's memory.
        return web.json_response(tuning_job.status())

    @server.routes.post(f"{PREFIX}/tune/cancel")
    async def cancel_tuning(_: web.Request) -> web.Response:
        tuning_job.cancel()
        return web.json_response(tuning_job.status())

    server.add_on_prompt_handler(_stop_tuning)


def machine_status() -> dict[str, Any]:
    first, *others = _devices()
    described = [{"device": str(device), **_status_of(device)} for device in others]
    return _status_of(first) | ({"other_gpus": described} if others else {})


def _devices() -> list[torch.device]:
    return gpu.every_device(comfy.model_management.get_torch_device())


def _status_of(device: torch.device) -> dict[str, Any]:
    journal = Journal(device)
    kept = {"kept_trials": journal.count_trials(), "unfinished": journal.is_unfinished()}
    return {
        "gpu": dataclasses.asdict(gpu.detect(device)),
        "software": fingerprint(device),
        "backends": status.availability(device),
        "set_aside": status.set_aside(device),
        "tuning": {**status.tuning_state(device), **kept},
    }


def _stop_tuning(prompt: dict[str, Any]) -> dict[str, Any]:
    """A workflow gets the GPU to itself: beside it the tuner would store wrong winners. It can resume later."""
    tuning_job.cancel("A workflow was queued, and got the GPU.")
    return prompt


def _refuse(code: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=code)
