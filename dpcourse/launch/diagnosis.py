"""From every rank's state to the one rank at fault. Nothing here touches a process."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from dpcourse.comm.runtime.activity import Need
from dpcourse.comm.runtime.advice import advice_for
from dpcourse.launch.status import RankState, Status

Kind = Literal["raised", "died", "frozen", "stuck", "returned", "mismatch", "deadlock"]
Ranks = Sequence[RankState]


class Verdict(NamedTuple):
    rank: int
    kind: Kind
    cause: str  # completes "rank 2 …"
    advice: str = ""


def diagnose(ranks: Ranks, timeout: float) -> Verdict | None:
    """None while the run may still end well. Causes are tried before their possible effects."""
    dead = [state for state in ranks if state.died and state.nature is None]
    return (
        _death([state for state in dead if state.exit_code != -signal.SIGABRT])
        or _exception(ranks)
        or _mismatch(ranks)
        or _death(dead)  # gloo may abort a rank over what a peer did
        or _early_return(ranks)
        or _deadlock(ranks)
        or _timeout(ranks, timeout)
        or _suspension(ranks, timeout)
    )


def unmet_needs(state: RankState, ranks: Ranks) -> list[Need]:
    """The headers that `state` waits for, and whose other side its peers have not posted."""

    def posted(need: Need) -> int:
        peer = ranks[need.peer].status
        return (peer.headers_sent if need.to == "send" else peer.headers_asked).get(state.rank, 0)

    return [need for need in state.status.needs if need.header and posted(need) < need.header]


def awaited(state: RankState, ranks: Ranks) -> list[int]:
    return sorted({need.peer for need in unmet_needs(state, ranks) or state.status.needs})


def call_of(status: Status) -> str:
    return str(status.operation or status.raw_call or "a torch.distributed call")


def ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def name_ranks(numbers: Iterable[int]) -> str:
    *rest, last = ordered = sorted(numbers)
    if len(rest) > 2 and ordered == list(range(ordered[0], last + 1)):
        return f"ranks {ordered[0]} to {last}"
    return f"ranks {', '.join(map(str, rest))} and {last}" if rest else f"rank {last}"


def first_line(text: str, limit: int = 200) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= limit else line[: limit - 1] + "…"


def _death(dead: Ranks) -> Verdict | None:
    if not dead:
        return None
    state, advice = dead[0], ""
    assert state.exit_code is not None
    cause = f"{ending(state.exit_code)} before it returned"
    if state.exit_code == -signal.SIGKILL:
        advice = "If nobody killed it, the system probably ran out of memory."
    elif "op.preamble.length <= op.nbytes" in state.last_words:
        cause = "was aborted by gloo: a peer sent it a longer message than it expected"
        advice = "Raw torch.distributed calls are not checked: compare the ranks' sizes and dtypes."
    return Verdict(state.rank, "died", cause, advice)


def _exception(ranks: Ranks) -> Verdict | None:
    for state in ranks:
        if (failure := state.status.failure) and failure.nature == "own":
            cause = f"raised {failure.type}: {first_line(failure.message)}".removesuffix(": ")
            return Verdict(state.rank, "raised", cause)
    return None


def _mismatch(ranks: Ranks) -> Verdict | None:
    quarrels = [(state, found) for state in ranks if (found := state.status.disagreement)]
    if not quarrels:
        return None
    involved = {
        rank
        for state, found in quarrels
        if found.over_collective and state.status.operation
        for rank in (*state.status.operation.members, found.peer)
    }
    if verdict := _different_calls(ranks, involved):
        return verdict

    # Bare exchanges differ from rank to rank anyway: blame the one in most quarrels, and in a
    # tie the sender, of whom the message speaks first.
    count = Counter(rank for state, found in quarrels for rank in (state.rank, found.peer))
    blame = [(count[found.peer], True, found.peer, state) for state, found in quarrels]
    blame += [(count[state.rank], False, state.rank, state) for state, _ in quarrels]
    _, _, rank, witness = max(blame, key=lambda entry: entry[:2])
    assert witness.status.failure is not None
    message = first_line(witness.status.failure.message, limit=400)
    named = message.startswith(f"rank {rank} ")
    cause = message.removeprefix(f"rank {rank} ") if named else f"is out of step: {message}"
    advice = "A send and its receive must agree in size and dtype. No data was mixed."
    return Verdict(rank, "mismatch", cause, advice)


def _different_calls(ranks: Ranks, involved: Iterable[int]) -> Verdict | None:
    calls = {
        rank: (str(operation), operation.members) if operation.number else "an exchange"
        for rank in involved
        if (operation := ranks[rank].status.operation)
    }
    if (split := _odd_one_out(calls)) is None:
        return None
    advice = advice_for(*(call_of(ranks[rank].status) for rank in (split[0], split[1][0])))
    return Verdict(split[0], "mismatch", _contrast(ranks, *split), advice)


def _early_return(ranks: Ranks) -> Verdict | None:
    for state in ranks:
        for need in _blocking(state, ranks):
            if ranks[need.peer].status.phase == "returned":
                return _returned(need.peer, state)
    return None


def _returned(rank: int, waiter: RankState) -> Verdict:
    cause = f"returned while rank {waiter.rank} still waits for it in {call_of(waiter.status)}"
    advice = "It returned early, or skipped a call that others made."
    return Verdict(rank, "returned", cause, f"{advice} {advice_for(call_of(waiter.status))}")


def _deadlock(ranks: Ranks) -> Verdict | None:
    """A cycle of unmet needs is proof, however old each report is: for the first of those waits
    to end, another of them would have had to end before it."""
    waits = {state.rank: _blocking(state, ranks) for state in ranks}
    while free := [r for r, needs in waits.items() if not any(n.peer in waits for n in needs)]:
        for rank in free:
            del waits[rank]
    if not waits:
        return None
    if verdict := _different_calls(ranks, waits):  # they never got to compare headers
        return verdict
    rank = min(waits)
    path: dict[int, Need] = {}
    while rank not in path:
        path[rank] = next(need for need in waits[rank] if need.peer in waits)
        rank = path[rank].peer
    first, *rest = list(path)[list(path).index(rank) :]
    steps = [f"{r} for {path[r].peer} to {path[r].to}" for r in rest]
    steps = steps if len(steps) <= 3 else [steps[0], "…", steps[-1]]
    cause = f"is in a deadlock: it waits for rank {path[first].peer} to {path[first].to}"
    advice = (
        "A send ends only once its receive has begun. Put both halves of a hop in one exchange, "
        "and make the same calls in the same order on every rank."
    )
    return Verdict(first, "deadlock", ", ".join([cause, *steps]), advice)


def _blocking(state: RankState, ranks: Ranks) -> list[Need]:
    return [] if state.status.interrupted else unmet_needs(state, ranks)


def _timeout(ranks: Ranks, timeout: float) -> Verdict | None:
    """A wait has failed. Follow who waits for whom, to a rank that waits for nobody."""
    victims = [s for nature in ("timed out", "cut off") for s in ranks if s.nature == nature]
    if not victims:
        return None
    # A timeout closes the rank's sockets at once, though in a queued job it is raised later.
    unraised = [s for s in ranks if s.status.interrupted and not s.done]
    victim = victims[0] if victims[0].nature == "timed out" or not unraised else unraised[0]
    reached = [victim]
    for state in reached:
        if _is_waiting(state):  # a raw call does not say for whom, so it could be anyone
            peers = awaited(state, ranks) or range(len(ranks))
            reached += [ranks[peer] for peer in peers if ranks[peer] not in reached]
    idle = sorted((state for state in reached if not _is_waiting(state)), key=lambda s: s.rank)
    returned = [state for state in idle if state.done]
    waited = f"rank {victim.rank} waited {timeout:g} s in {call_of(victim.status)}"
    if returned and victim.nature == "cut off":
        return _returned(returned[0].rank, victim)
    if victim.nature == "cut off" and (failure := victim.status.failure):
        cause = f"lost its connection in {call_of(victim.status)}"
        return Verdict(victim.rank, "raised", cause, first_line(failure.message, limit=400))

    patience = "If it was only slow, pass a larger timeout."
    for state in idle:
        if state.frozen:
            return Verdict(state.rank, "frozen", f"is frozen: it does not answer, and {waited}")
    absent = next(((state.rank, state.status) for state in idle if not state.done), None)
    if slow := absent or _latecomer(victim, reached, ranks):
        rank, seen = slow
        where = f" at {seen.site}" if seen.site else ""
        return Verdict(rank, "stuck", f"is stuck or slow{where}: {waited}", patience)
    if returned:
        return _returned(returned[0].rank, victim)

    calls = {state.rank: call_of(state.status) for state in reached}
    if not any(s.status.operation for s in reached) and (split := _odd_one_out(calls)):
        cause = f"{_contrast(ranks, *split)}: a deadlock, which timed out after {timeout:g} s"
        return Verdict(split[0], "deadlock", cause)
    cause = (
        f"timed out after {timeout:g} s in {call_of(victim.status)}, "
        "and its peers are waiting too: probably a deadlock"
    )
    return Verdict(victim.rank, "deadlock", cause)


def _is_waiting(state: RankState) -> bool:
    if state.nature is not None:
        return True
    return not state.frozen and not state.done and state.status.waits


def _latecomer(victim: RankState, reached: Ranks, ranks: Ranks) -> tuple[int, Status] | None:
    """The rank that ran other code for longest near the end of the victim's wait, and where.

    One that came just too late looks like one more victim now, so only the lead-up can tell.
    """
    # Also the peers of needs that count as met: a latecomer's header may have come in vain.
    suspects = {s.rank for s in reached} | {need.peer for s in reached for need in s.status.needs}
    away = {
        rank: [
            own
            for own, victims in zip(ranks[rank].lead_up, victim.lead_up, strict=True)
            if victims.waits and own.phase == "running" and not own.waits
        ]
        for rank in sorted(suspects)
    }
    latest = max(away, key=lambda rank: len(away[rank]))
    return (latest, away[latest][-1]) if away[latest] else None


def _suspension(ranks: Ranks, timeout: float) -> Verdict | None:
    for state in ranks:
        if state.frozen and state.stopped_at is not None:
            return Verdict(
                state.rank, "frozen", f"is frozen: a signal stopped it {timeout:g} s ago"
            )
    return None


def _odd_one_out(calls: Mapping[int, Hashable]) -> tuple[int, list[int]] | None:
    """A rank of the smallest party, and the largest party. In a tie, the lowest rank is right."""
    parties: dict[Hashable, list[int]] = {}
    for rank in sorted(calls):
        parties.setdefault(calls[rank], []).append(rank)
    by_size = sorted(parties.values(), key=len, reverse=True)
    return (min(by_size[1:], key=len)[0], by_size[0]) if len(by_size) > 1 else None


def _contrast(ranks: Ranks, odd: int, majority: list[int]) -> str:
    own, usual = ranks[odd].status, ranks[majority[0]].status
    mine, theirs = call_of(own), call_of(usual)
    if own.operation and usual.operation and own.operation.members != usual.operation.members:
        mine += f" among {name_ranks(own.operation.members)}"
        theirs += f" among {name_ranks(usual.operation.members)}"
    return f"is in {mine}, but {name_ranks(majority)} {'are' if majority[1:] else 'is'} in {theirs}"
