"""Starts a real ComfyUI with the pack on a loopback port, and talks to it as its frontend does."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from .coroutines import run_in_thread
from .locations import ROOT, comfyui_path

PACK_FOLDER = "comfyui-attention-pack"
TINY_CHECKPOINT = "tiny.safetensors"
START_SECONDS = 600
PROMPT_SECONDS = 900
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PromptError(RuntimeError):
    """ComfyUI refused a prompt, a node raised, or the server died."""


@dataclass
class Result:
    outputs: dict
    events: list

    def of(self, kind: str) -> list[Any]:
        return [data for event, data in self.events if event == kind]


@dataclass
class Server:
    url: str
    base: Path
    home: Path
    process: subprocess.Popen

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def get(self, path: str) -> Any:
        return self._request(path, None)

    def post(self, path: str, body: Any) -> Any:
        return self._request(path, json.dumps(body).encode())

    def run(self, prompt: dict, extra_data: dict | None = None) -> Result:
        return run_in_thread(asyncio.wait_for(self._run(prompt, extra_data or {}), PROMPT_SECONDS))

    def _request(self, path: str, body: bytes | None) -> Any:
        request = urllib.request.Request(self.url + path, body, {"Content-Type": "application/json"})
        with _direct.open(request, timeout=PROMPT_SECONDS) as response:
            return json.loads(response.read() or "null")

    async def _run(self, prompt: dict, extra_data: dict) -> Result:
        client = uuid.uuid4().hex
        events = []
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/ws?clientId={client}") as ws:
            await ws.receive()  # The greeting: from here on the server knows this client.
            try:
                job = {"prompt": prompt, "client_id": client, "extra_data": extra_data}
                prompt_id = self.post("/prompt", job)["prompt_id"]
            except urllib.error.HTTPError as error:
                raise PromptError(error.read().decode()) from None
            async for message in ws:
                if message.type != aiohttp.WSMsgType.TEXT:
                    continue
                event = message.json()
                kind, data = event["type"], event["data"]
                events.append((kind, data))
                if kind in ("execution_error", "execution_interrupted"):
                    raise PromptError(f"{data.get('exception_message', kind)}\n{''.join(data.get('traceback', []))}")
                if kind == "executing" and data["node"] is None and data.get("prompt_id") == prompt_id:
                    return Result(self.get(f"/history/{prompt_id}")[prompt_id]["outputs"], events)
        raise PromptError(f"The server went away:\n{self.log()[-3000:]}")


def copy_pack(target: Path) -> None:
    """A copy, since Windows lets few users make links."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests")
    shutil.copytree(ROOT, target, ignore=ignored)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def start_server(
    base: Path,
    environment: Mapping[str, str] | None = None,
    *,
    folder: str = PACK_FOLDER,
    gpu: bool = False,
    frontend: Path | None = None,
    flags: Sequence[str] = (),
) -> Iterator[Server]:
    """Everything the server writes stays under `base`. A pack that is already in `folder` there is kept."""
    custom_nodes = base / "custom_nodes"
    if not (custom_nodes / folder).exists():
        copy_pack(custom_nodes / folder)
    (custom_nodes / "tiny_models.py").write_text("from sandbox.server_nodes import NODE_CLASS_MAPPINGS\n")
    checkpoints = base / "models" / "checkpoints"
    checkpoints.mkdir(parents=True, exist_ok=True)
    (checkpoints / TINY_CHECKPOINT).touch()

    port, home = _free_port(), base / "attention-pack-home"
    command = [sys.executable, str(comfyui_path() / "main.py"), "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--disable-api-nodes", "--base-directory", str(base), "--database-url", "sqlite:///:memory:", *flags]
    command += ["--front-end-root", str(frontend)] if frontend else []
    variables = {
        **os.environ,
        "ATTENTION_PACK_HOME": str(home),
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": "0" if gpu else "1",
        **(environment or {}),
    }
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT / "scripts")]))
    with (base / "server.log").open("wb") as log:
        process = subprocess.Popen(
            command if gpu else [*command, "--cpu"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=base,
            env=variables,
        )
    server = Server(f"http://127.0.0.1:{port}", base, home, process)
    try:
        _wait_until_ready(server)
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_until_ready(server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            server.get("/queue")
            if "(IMPORT FAILED)" not in server.log():  # ComfyUI's mark on a custom node
                return
            break
        time.sleep(0.3)
    raise RuntimeError(f"ComfyUI did not start with the pack:\n{server.log()[-6000:]}")
