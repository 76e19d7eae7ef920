"""Stands around ComfyUI's run of a workflow that uses the pack, and around each of its nodes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import execution
import nodes

import comfy.model_management
from comfy.cli_args import args as flags
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from ...system import activity
from ..output import events
from ..patching.forward_pass.selection import Selection
from ..patching.forward_pass.swaps import Swap, swapped
from ..patching.models import always_on
from ..settings import always_on_setting, sage_setting
from . import metadata
from .record import Result, Run

NODE_PREFIX = "AttentionPack"
CANCELLED = "The run was cancelled."

last_under_setting: Run | None = None  # the latest workflow, if the always-on setting held for it


def follow_workflows() -> None:
    execute = execution.PromptExecutor.execute

    @functools.wraps(execute)
    def followed(executor: Any, prompt: dict[str, Any], prompt_id: str, *args: Any, **kwargs: Any) -> Any:
        with _following(prompt, prompt_id):
            return execute(executor, prompt, prompt_id, *args, **kwargs)

    execution.PromptExecutor.execute = followed
    activity.listeners.append(lambda message: events.send(events.BUSY, {"message": message}))


@contextlib.contextmanager
def _following(prompt: dict[str, Any], prompt_id: str) -> Iterator[None]:
    global last_under_setting
    sage_setting.begin_workflow()
    backend, last_under_setting = always_on_setting.begin_workflow(), None
    if not backend and not any(_is_ours(node.get("class_type")) for node in prompt.values()):
        yield
        return
    follower = _Follower(Run(prompt_id, backend))
    last_under_setting = follower.run if backend else None
    try:
        with swapped(follower.swaps()), always_on.applied(backend) if backend else contextlib.nullcontext():
            yield
    finally:
        follower.run.end()
        follower.tell()


class _Follower:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._graph: Any = None  # ComfyUI's DynamicPrompt
        self._node_id = ""
        self._settled: set[str] = set()  # the nodes that have run, or whose results the cache has given
        self._told = 0

    def swaps(self) -> Iterator[Swap]:
        yield events, "keeper", self._keep
        yield execution, "execute", self._around_visit(execution.execute)
        if self.run.always_on:
            yield execution, "get_output_data", self._around_work(execution.get_output_data, self.run.always_on)

    def tell(self) -> None:
        if self.run.revision != self._told:
            self._told = self.run.revision
            events.send(events.RESULTS, self.run.for_nodes())

    def _keep(self, kind: str, data: dict[str, Any], selection: Selection | None = None) -> None:
        if self.run.ended or (kind == events.ALWAYS_ON_RAN and not data["calls"] and not data["notes"]):
            return
        context = get_executing_context()  # An asynchronous node goes on after its visit.
        node_id = self._graph.get_real_node_id(context.node_id if context else self._node_id)
        self.run.add(node_id, Result(kind, data, selection))
        if kind == events.ALWAYS_ON_RAN:
            events.send(kind, self.run.for_panel())

    def _around_visit(self, visit: Callable[..., Any]) -> Callable[..., Any]:
        """ComfyUI visits a node to run it, or to take its output from the cache."""

        @functools.wraps(visit)
        async def execute(
            server: Any, graph: Any, caches: Any, node_id: str, extra_data: Any, executed: Any, *args: Any, **kw: Any
        ) -> Any:
            if self.run.ended:  # Another pack has kept this stand-in.
                return await visit(server, graph, caches, node_id, extra_data, executed, *args, **kw)
            self._graph, self._node_id = graph, node_id
            node_type, real_id = graph.get_node(node_id)["class_type"], graph.get_real_node_id(node_id)
            node_class = nodes.NODE_CLASS_MAPPINGS[node_type]
            for source in _sources(graph, node_id, self._settled):
                self._settled.add(source)
                self.run.recall(source, _cache_key(caches, source))
            saves = getattr(node_class, "OUTPUT_NODE", False) and not flags.disable_metadata
            description = metadata.describe(self.run, _sources(graph, real_id, set())) if saves else None
            with metadata.offered(description, extra_data, node_class) as extra_data:
                outcome = await visit(server, graph, caches, node_id, extra_data, executed, *args, **kw)
            if outcome[0] == execution.ExecutionResult.FAILURE:
                self.run.forget_cached(real_id)
                if _is_ours(node_type):
                    self._keep(events.OUTPUT, {"error": _in_words(outcome[2])})
            elif outcome[0] == execution.ExecutionResult.SUCCESS and node_id == real_id:
                self._settled.add(node_id)
                settle = self.run.remember if node_id in executed else self.run.recall
                settle(node_id, _cache_key(caches, node_id))
            self.tell()
            return outcome

        return execute

    def _around_work(self, work: Callable[..., Any], backend: str) -> Callable[..., Any]:
        @functools.wraps(work)
        async def get_output_data(*args: Any, **kwargs: Any) -> Any:
            node_type = self._graph.get_node(self._node_id)["class_type"]
            if self.run.ended or _is_ours(node_type):
                return await work(*args, **kwargs)
            with always_on.around_node(nodes.NODE_DISPLAY_NAME_MAPPINGS.get(node_type, node_type), backend):
                return await work(*args, **kwargs)

        return get_output_data


def _sources(graph: Any, node_id: str, known: set[str]) -> set[str]:
    """All the nodes that feed this one, short of the `known` ones."""
    found, waiting = set[str](), [node_id]
    while waiting:
        links = filter(is_link, graph.get_node(waiting.pop())["inputs"].values())
        new = {source for source, _ in links if graph.has_node(source)} - found - known
        found |= new
        waiting += new
    return found


def _cache_key(caches: Any, node_id: str) -> Hashable:
    """With --cache-none there are no keys."""
    keys = getattr(caches.outputs, "cache_key_set", None)
    return (keys and keys.get_data_key(node_id)) or object()


def _is_ours(node_type: object) -> bool:
    return str(node_type).startswith(NODE_PREFIX)


def _in_words(failure: BaseException) -> str:
    return CANCELLED if isinstance(failure, comfy.model_management.InterruptProcessingException) else str(failure)
