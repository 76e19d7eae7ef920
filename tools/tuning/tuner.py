"""The tuner: finds the fastest correct tiles on this GPU, then the fastest backends, and stores them."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from time import monotonic

import torch

from ...attention_backends import registry
from ...attention_backends.auto import measurements, ranking
from ...attention_backends.calls.bucket import Bucket
from ...attention_backends.guard import incidents
from ...attention_backends.guard.incident import CRASHED
from ...attention_backends.state import stored, tuned_tiles
from ...kernels.configs import config, config_file
from ...kernels.configs.tile import Tile
from ...system import tritons
from ...system.errors import UserError
from ...system.gpu import detect
from ...system.state import HOME_VARIABLE, locked
from ..harness.compile_pool import CompilePool, can_compile_for, default_jobs
from ..harness.machine import ONLY_BY_NAME, find_device
from ..harness.row import OK, UNSUPPORTED, Row
from ..harness.session import NO_GPU_NOTE, POLL_SECONDS, Contender, Session
from ..harness.timing import race
from ..harness.workload import Workload
from . import tile_search
from .journal import Journal
from .report import CANCELLED, DONE, OUT_OF_TIME, STARTING, BackendWinner, TileWinner, TuningReport
from .searches import BACKEND_OF_KERNEL, Search, lightened, plan_searches

DEFAULT_SHAPES = "flux, sdxl, wan-480p, sd15, sdxl-cross"
DEFAULT_BUDGET, MOST_BUDGET = 120.0, 86_400.0
SEARCH_SECONDS, FINAL_SECONDS = 0.03, 0.15  # of timing, for a candidate and for a finalist or backend
FINALISTS = 3
WORTHWHILE = 1.02  # A tile replaces the one in use only if it is faster by more than the noise.
HANG_SECONDS, COMPILE_AND_HANG_SECONDS = 15.0, 60.0
# The search stops in time for the finals and the backends' races, which each take about so many seconds and trials.
FINAL_COST, RACE_COST = (0.7, 3), (3.0, 8)
MOST_RESERVE_SHARE = 0.4


@dataclass(frozen=True)
class Options:
    workloads: Sequence[Workload]
    kernels: Sequence[str] = config.KERNELS
    budget: float = DEFAULT_BUDGET
    device: str | None = None
    jobs: int | None = None
    start_from: str | None = None  # a GPU family whose config the search starts from, blind to this GPU's
    fresh: bool = False
    fresh_once_tuned: bool = False  # resume, but start again if nothing is left to do
    named: Sequence[str] = ()  # the backends that the user asked for by name

    def __post_init__(self) -> None:
        if not self.workloads:
            raise UserError(f"No shape was given. Try {DEFAULT_SHAPES}.")
        if not 0 < self.budget <= MOST_BUDGET:
            raise UserError(f"The budget is in seconds, above 0 and at most {MOST_BUDGET:.0f}; not {self.budget}.")
        if self.start_from is not None:
            config_file.load(self.start_from)


class _Ended(Exception):
    """Unwinds the tuner. The argument is the report's state."""


class Tuner:
    """`report` is kept up to date for other threads to read. `on_progress` gets the share done and a few words."""

    def __init__(self, options: Options, on_progress: Callable[[float, str], None] = lambda *_: None) -> None:
        self.options = options
        self.report = TuningReport(options.budget)
        self.why_cancelled = ""
        self._on_progress = on_progress
        self._begun: float | None = None
        self._cancelled = False
        self._trial_seconds: list[float] = []

    def cancel(self, why: str = "") -> None:
        if not self._cancelled:
            self.why_cancelled = why
        self._cancelled = True

    def run(self) -> TuningReport:
        self._device = find_device(self.options.device)
        jobs = (self.options.jobs or default_jobs()) if can_compile_for(detect(self._device)) else 0
        try:
            with (
                _alone(self._device),
                CompilePool(jobs) as self._pool,
                Session(str(self._device), self._checkpoint, self.options.named) as self._session,
            ):
                state = self._tune(self.options.fresh)
                if self.options.fresh_once_tuned and state == DONE and self.report.doing == STARTING:
                    self.report = TuningReport(self.options.budget)
                    state = self._tune(fresh=True)
                self.report.state = state
        except _Ended as ending:
            self.report.state = ending.args[0]
        return self.report

    def _tune(self, fresh: bool) -> str:
        options, machine = self.options, self._session.machine
        workloads = self._session.fitted([lightened(workload, machine.gpu) for workload in options.workloads])
        tuned_tiles.own_config(self._device)  # If it is mistyped, say so now.
        self.report.machine = machine.details
        self.report.notes += [] if machine.has_gpu else [NO_GPU_NOTE]
        self._journal = Journal(self._device)
        if fresh:
            self._journal.clear()
        searches = plan_searches(workloads, self._kernels_to_search(), machine, options.start_from)
        if not searches:
            why = machine.unavailable.get("fa2_triton", "they do not take these shapes on this GPU")
            self.report.notes.append(f"No tiles were searched for the bundled kernels: {why}.")
        self.report.resumed = sum(len(self._journal.trials(search.topic)) for search in searches)

        self._begun = monotonic()
        self._journal.mark_unfinished(True)
        complete = self._search(searches)
        for search in searches:
            self._settle(search)
        for asked, workload in zip(options.workloads, workloads, strict=True):
            self._race_backends(asked if machine.has_gpu else workload, workload)
        self._journal.mark_unfinished(not complete)
        return DONE if complete else OUT_OF_TIME

    def _kernels_to_search(self) -> list[str]:
        """Tiles are launched past the guard, so what it holds back is left out here, with a note."""
        machine, kernels = self._session.machine, []
        crashes = {one.backend: one for one in incidents.standing(self._device) if one.cause == CRASHED and one.whole}
        for kernel in self.options.kernels:
            name = BACKEND_OF_KERNEL[kernel]
            if name in self.options.named:
                kernels.append(kernel)
            elif name in crashes and tritons.at_risk_from_int8(machine.gpu):
                self.report.notes.append(f"{name} is tuned only if you name it, since it {crashes[name].happening}.")
            elif machine.unavailable.get(name, "").startswith(ONLY_BY_NAME):
                self.report.notes.append(f"{name} was not tuned, since {machine.unavailable[name]}.")
            else:
                kernels.append(kernel)
        return kernels

    def _search(self, searches: Sequence[Search]) -> bool:
        """Compile in parallel, and time each tile as it comes in. Returns whether nothing is left to try."""
        gpu = self._session.machine.gpu
        compiling: dict[Future[str | None], tuple[Search, Tile]] = {}
        with self._pool as pool:
            while self._elapsed() + self._reserve(len(searches)) < self.options.budget:
                self._checkpoint()
                chosen = self._next(searches, list(compiling.values()))
                if not chosen and not compiling:
                    return True
                if chosen and not pool.jobs:
                    self._try(*chosen, COMPILE_AND_HANG_SECONDS)
                # Compilers run only a little ahead of the timing, so that they work on what has proved promising.
                elif chosen and pool.has_room and len(compiling) < 2 * pool.jobs:
                    search, tile = chosen
                    compiling[pool.submit(search.workload, search.kernel, tile, gpu)] = chosen
                else:
                    done = wait({*compiling, *pool.pending}, POLL_SECONDS, FIRST_COMPLETED).done
                    self._checkpoint()
                    if ready := next((future for future in compiling if future in done), None):
                        search, tile = compiling.pop(ready)
                        if fault := ready.result():
                            self._record(search, tile, fault=fault)
                        else:
                            self._try(search, tile, HANG_SECONDS)
        return self._next(searches, []) is None

    def _reserve(self, finals: int) -> float:
        trial = statistics.median(self._trial_seconds or [0.0])
        costs = [FINAL_COST] * finals + [RACE_COST] * len(self.options.workloads)
        return min(sum(seconds + trials * trial for seconds, trials in costs), MOST_RESERVE_SHARE * self.options.budget)

    def _next(self, searches: Sequence[Search], under_way: Sequence[tuple[Search, Tile]]) -> tuple[Search, Tile] | None:
        """From the search that has had the fewest turns."""
        trials = {search: self._journal.trials(search.topic) for search in searches}
        tried = {each: {*trials[each], *(tile for search, tile in under_way if search is each)} for each in searches}
        for search in sorted(searches, key=lambda each: len(tried[each])):
            times = {tile: entry.seconds for tile, entry in trials[search].items() if entry.seconds}
            gpu, head_size = self._session.machine.gpu, search.workload.head_size
            if tiles := tile_search.candidates(search.ladder, times, tried[search], gpu, head_size, search.kernel):
                return search, tiles[0]
        return None

    def _try(self, search: Search, tile: Tile, allowance: float) -> None:
        self.report.doing = f"{search.backend} on {search.workload.name}: {tile}"
        begun = monotonic()
        with self._journal.trying(search.topic, tile):
            row = self._time(search, [tile], SEARCH_SECONDS, allowance)[tile]
        self._trial_seconds.append(monotonic() - begun)
        self._record(search, tile, row.seconds, "" if row.status == OK else f"{row.status}: {row.detail}")

    def _record(self, search: Search, tile: Tile, seconds: float | None = None, fault: str = "") -> None:
        self._journal.record(search.topic, tile, seconds, fault)
        self._journal.store.require_saved()
        self.report.tried += 1
        if fault:
            self.report.rejected.append(f"{search.backend} on {search.workload.name}, {tile}: {fault}")

    def _time(self, search: Search, tiles: Sequence[Tile], seconds: float, allowance: float) -> dict[Tile, Row]:
        rows = {tile: Row(search.backend, self._session.machine.precisions[search.backend]) for tile in tiles}
        contenders = {Contender(search.backend, tile): row for tile, row in rows.items()}
        race(self._session, search.workload, contenders, seconds, allowance)
        return rows

    def _settle(self, search: Search) -> None:
        """The best few meet the tile in use, interleaved. Their first times were taken apart, beside the compilers."""
        trials = self._journal.trials(search.topic)
        earlier = self._journal.conclusion(search.topic)
        if earlier.get("trials") == len(trials):
            self.report.tiles.append(TileWinner(**earlier["winner"]))
            return
        times = {tile: entry.seconds for tile, entry in trials.items() if entry.seconds}
        finalists = sorted(times, key=times.__getitem__)[:FINALISTS]
        if not finalists:
            if trials:  # The likely cause is the set-up or a full GPU, which the user can mend.
                why = next(iter(trials.values())).fault
                self.report.faults.append(f"No tile of {search.backend} worked on {search.workload.name} ({why}).")
                self._journal.retry(search.topic)
            return
        self.report.doing = f"{search.backend} on {search.workload.name}: the final"
        defending = [search.in_use] if search.in_use in times or search.in_use not in trials else []
        rows = self._time(search, list(dict.fromkeys(finalists + defending)), FINAL_SECONDS, COMPILE_AND_HANG_SECONDS)
        seconds = {tile: row.seconds for tile, row in rows.items() if row.seconds}
        for tile in rows.keys() - seconds.keys():
            self._record(search, tile, fault=f"{rows[tile].status}: {rows[tile].detail}")
        best = min(filter(seconds.get, finalists), key=seconds.__getitem__, default=None)
        if best is None:
            self._settle(search)  # with the runners-up
            return
        replaces = seconds[best] * WORTHWHILE < seconds.get(search.in_use, math.inf)
        # The tile in use is stored too, or a winner for another length or head size would take its calls.
        search.save(self._device, best if replaces else search.in_use)
        tuned_tiles.store(self._device).require_saved()
        names = search.workload.name, search.backend, str(best), str(search.in_use)
        winner = TileWinner(*names, seconds[best], seconds.get(search.in_use), replaces)
        self.report.tiles.append(winner)
        count = len(self._journal.trials(search.topic))
        self._journal.conclude(search.topic, {"trials": count, "winner": vars(winner)})

    def _race_backends(self, asked: Workload, workload: Workload) -> None:
        """For `auto` and `auto_quantized`. `workload` is the part of `asked` that is run."""
        machine = self._session.machine
        field = [each for each in registry.contenders(self._device, True) if each.name not in machine.unavailable]
        grounds = stored.digest([[(each.name, each.build()) for each in field], str(tuned_tiles.saved(self._device))])
        topic = f"backends | {asked.describe()}"
        earlier = self._journal.conclusion(topic)
        if earlier.get("grounds") == grounds:
            self.report.backends.append(BackendWinner(**earlier["winner"]))
            return
        self.report.doing = f"all backends on {workload.name}"
        rows = {Contender(each.name): Row(each.name, each.precision) for each in field}
        race(self._session, workload, rows, FINAL_SECONDS, COMPILE_AND_HANG_SECONDS)
        failures = [row for row in rows.values() if row.status not in (OK, UNSUPPORTED)]
        self.report.faults += [f"{row.backend} on {workload.name}: {row.status}: {row.detail}" for row in failures]
        if seconds := {row.backend: row.seconds for row in rows.values() if row.seconds}:
            planes = asked.batch * asked.heads
            bucket = Bucket.around(asked.dtype, asked.head_size, asked.masking, planes, asked.queries, asked.keys)
            measurements.save_tuned(self._device, bucket, seconds)
            measurements.tuned(self._device).require_saved()
            fastest_first = ranking.fastest_first(seconds)
            exact = next((name for name in fastest_first if machine.precisions[name] == "full"), None)
            self.report.backends.append(winner := BackendWinner(workload.name, exact, fastest_first[0]))
            if not failures:
                self._journal.conclude(topic, {"grounds": grounds, "winner": vars(winner)})

    def _elapsed(self) -> float:
        return 0.0 if self._begun is None else monotonic() - self._begun

    def _checkpoint(self) -> None:
        report = self.report
        report.elapsed = self._elapsed()
        if self._cancelled:
            raise _Ended(CANCELLED)
        if report.elapsed > report.budget:
            raise _Ended(OUT_OF_TIME)
        self._on_progress(report.elapsed / report.budget, f"{report.tried} tried; {report.doing}")


@contextlib.contextmanager
def _alone(device: torch.device) -> Iterator[None]:
    folder = stored.of(device).folder
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(folder / "tuner.lock", timeout=0))
        except TimeoutError:
            raise UserError(
                "Another tuner is at work on this GPU, and would spoil the timings. Let it finish."
            ) from None
        except OSError as error:
            raise UserError(
                f"The results could not be kept in {folder} ({error.strerror or error}). "
                f"Point {HOME_VARIABLE} at a writable folder."
            ) from None
        yield
