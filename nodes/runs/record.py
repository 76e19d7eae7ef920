"""What the pack did in one run of a workflow, with what ComfyUI's cache brought along from earlier runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from ..output import events
from ..patching.forward_pass.selection import Selection
from . import totals

MOST_RUNS, MOST_REMEMBERED = 100, 1000


class Result(NamedTuple):
    kind: str  # one of events'
    data: dict[str, Any]
    selection: Selection | None = None


class Run:
    def __init__(self, prompt_id: str, always_on: str | None) -> None:
        self.prompt_id = prompt_id
        self.always_on = always_on
        self.results: dict[str, list[Result]] = {}  # by the node that did the work, such as a sampler
        self.cached: set[str] = set()
        self.ended = False
        self.revision = 0
        _put(_runs, prompt_id, self, MOST_RUNS)

    def add(self, node_id: str, result: Result) -> None:
        self.forget_cached(node_id)
        self._set(node_id, [*self.results.get(node_id, ()), result])

    def remember(self, node_id: str, cache_key: Hashable) -> None:
        """For as long as ComfyUI may give that node's output from its cache."""
        self.forget_cached(node_id)
        _remembered.pop(cache_key, None)
        if results := self.results.get(node_id):
            _put(_remembered, cache_key, results, MOST_REMEMBERED)

    def recall(self, node_id: str, cache_key: Hashable) -> None:
        if node_id not in self.results and (results := _remembered.get(cache_key)):
            _put(_remembered, cache_key, results, MOST_REMEMBERED)
            self.cached.add(node_id)
            self._set(node_id, results)

    def forget_cached(self, node_id: str) -> None:
        if node_id in self.cached:
            self.cached.remove(node_id)
            self._set(node_id, [])

    def end(self) -> None:
        self.ended = True
        self.revision += 1

    def for_nodes(self) -> dict[str, Any]:
        """What each of the pack's nodes is to show, and which nodes' work that tells of."""
        revision, ended = self.revision, self.ended  # A route reads this while the run goes on.
        owned: dict[str, list[tuple[str, Result]]] = defaultdict(list)
        for maker, results in self.results.items():
            for result in results:
                if result.kind != events.ALWAYS_ON_RAN:
                    owned[result.data.get("node_id") or maker].append((maker, result))
        nodes = {owner: self._shown(pairs) for owner, pairs in owned.items()}
        return {"prompt_id": self.prompt_id, "revision": revision, "ended": ended, "nodes": nodes}

    def for_panel(self) -> dict[str, Any]:
        """What ran under the always-on setting."""
        by_part: dict[str, list[tuple[str, Result]]] = defaultdict(list)
        for maker, results in self.results.items():
            for result in results:
                if result.kind == events.ALWAYS_ON_RAN:
                    by_part[result.data["part"]].append((maker, result))
        parts = {
            part: {**totals.of_calls([result.data for _, result in pairs]), "cached": self._all_cached(pairs)}
            for part, pairs in by_part.items()
        }
        return {"prompt_id": self.prompt_id, "backend": self.always_on, "parts": parts}

    def _shown(self, pairs: list[tuple[str, Result]]) -> dict[str, Any]:
        kind = pairs[-1][1].kind
        reports = [result.data for _, result in pairs if result.kind == kind]
        add_up = {events.RAN: totals.of_calls, events.CAPTURED: totals.of_captures}.get(kind)
        return {
            "value": add_up(reports) if add_up else reports[-1],
            "made_by": list(dict.fromkeys(maker for maker, _ in pairs)),
            "cached": self._all_cached(pairs),
        }

    def _all_cached(self, pairs: Iterable[tuple[str, Result]]) -> bool:
        return all(maker in self.cached for maker, _ in pairs)

    def _set(self, node_id: str, results: list[Result]) -> None:
        self.results = {**self.results, node_id: results}  # A reader keeps the one that it began with.
        self.revision += 1


_runs: dict[str, Run] = {}
_remembered: dict[Hashable, list[Result]] = {}  # by ComfyUI's cache key, which holds all the inputs that made them


def find(prompt_id: str) -> Run | None:
    return _runs.get(prompt_id)


def _put(newest_last: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    newest_last.pop(key, None)
    newest_last[key] = value
    if len(newest_last) > most:
        del newest_last[next(iter(newest_last))]
