"""The lease example never gives one term to two holders, and these tests would notice."""

import contextlib
import errno
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from examples import lease as example
from examples.lease import Lease
from tests.support.proxy import LoseReply, Proxy
from tests.support.servers import KEY, SECRET, s3_options, unique_name
from tfenv import Env, errors
from tfenv.testing import FakeEnv, ScheduleFailure, explore

RACERS = 4
# SeaweedFS holds up a write that meets another for two seconds or more.
ROUNDS = {"local": 25, "minio": 15, "seaweed": 4}
FAKE_PATHS = ["/tmp/leader", "s3://bucket/leader", "gs://bucket/leader", "az://bucket/leader"]


class WithoutCondition(Lease):
    def _replace(self, data, version):
        self.env.write_file(self.path, data, atomic=True)


class WithoutExclusiveCreation(Lease):
    def _create(self, data):
        self.env.write_file(self.path, data, atomic=True)


def assert_one_holder_a_term(terms):
    assert len(terms) == len(set(terms)), f"two holders of one term in {sorted(terms)}"


# One candidate at a time


@pytest.mark.parametrize("path", FAKE_PATHS)
def test_renewing_releasing_and_taking_over(fake_env, path):
    ann, bob = Lease(fake_env, path, "same name"), Lease(fake_env, path, "same name")
    assert not ann.renew()
    assert ann.acquire() == 1
    for _ in range(3):
        fake_env.advance(9)
        assert bob.acquire() is None
        assert ann.renew()
    fake_env.advance(10)
    assert bob.acquire() == 2
    assert not ann.renew()
    ann.release()
    assert ann.acquire() is None
    bob.release()
    assert not bob.renew()
    assert ann.acquire() == 3


def test_no_version_comes_back_on_s3(fake_env):
    lease, versions = Lease(fake_env, "s3://bucket/leader", "ann"), set()
    for step in (lease.acquire, lease.renew, lease.renew, lease.release):
        step()
        versions.add(fake_env.file_info(lease.path).version)
    assert len(versions) == 4


def test_it_leaves_another_file_alone(fake_env):
    fake_env.write_file("/tmp/notes", b"[1]")
    with pytest.raises(errors.FailedPreconditionError, match="other than a lease"):
        Lease(fake_env, "/tmp/notes", "ann").acquire()
    assert fake_env.read_file("/tmp/notes") == b"[1]"


@pytest.mark.parametrize(("path", "op"), [("/tmp/leader", "rename"), ("s3://b/leader", "close")])
def test_an_unknown_outcome_is_settled_by_reading(fake_env, path, op):
    lease = Lease(fake_env, path, "ann")
    for term in (1, 2):
        fake_env.faults.add(op, error=errno.ETIMEDOUT, nth=1)
        with pytest.raises(TimeoutError):
            lease.acquire()
        assert lease.term is None
        fake_env.faults.add(op, error=errno.ETIMEDOUT, nth=1, when="after")
        assert lease.acquire() == term
        restarted = fake_env.crash()
        restarted.advance(10)
        assert Lease(restarted, path, "bob").acquire() == term + 1


# Every order of threads, with faults and power cuts


def campaign(env, kind, path, won):
    """Run three candidates, of which one lets each term expire. Pass each term won to `won`."""

    def stand(releases):
        lease = kind(env, path, "candidate", seconds=1)
        for _ in range(2):
            with contextlib.suppress(errors.OpError):
                if term := lease.acquire():
                    won(term)
                    if releases and lease.renew():
                        lease.release()
            env.sleep(1)

    for thread in [env.start_thread(stand, releases) for releases in (True, True, False)]:
        thread.join()


def add_faults(env):
    for when in ("before", "partway", "after"):
        env.faults.add("*", error=errno.ETIMEDOUT, probability=0.01, when=when)
    for publishing in ("rename", "close"):
        env.faults.add(publishing, error=errno.ETIMEDOUT, probability=0.2, when="after")


def explore_with_faults(kind, path):
    seen = set()

    def body(env):
        terms = []
        add_faults(env)
        campaign(env, kind, path, terms.append)
        assert_one_holder_a_term(terms)
        seen.add(tuple(terms))

    for seed in range(10):  # The seed decides which calls fail.
        explore(body, runs=12, seed=seed)
    return seen


def explore_with_power_cuts(kind, path):
    def body(env):
        add_faults(env)
        with env.record() as run:
            campaign(env, kind, path, run.mark)
        for state in run.crash_states(limit=60):
            state.env.clock.step_wall_clock(10)
            term = kind(state.env, path, "restarted").acquire()
            assert_one_holder_a_term([*state.marks, term])
            assert term > max(state.marks, default=0), str(state)

    for seed in range(4):
        explore(body, runs=4, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("path", FAKE_PATHS[:3])
def test_one_holder_a_term_in_any_order_and_with_faults(path):
    seen = explore_with_faults(Lease, path)
    assert len(seen) > 1
    assert max(map(len, seen)) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("path", FAKE_PATHS[:2])
def test_no_power_cut_frees_a_term(path):
    explore_with_power_cuts(Lease, path)


@pytest.mark.slow
@pytest.mark.parametrize("path", FAKE_PATHS[:2])
@pytest.mark.parametrize("kind", [WithoutCondition, WithoutExclusiveCreation])
def test_exploring_catches_a_broken_lease(kind, path):
    with pytest.raises(ScheduleFailure) as found:
        explore_with_faults(kind, path)
    assert "two holders of one term" in str(found.value.__cause__)


@pytest.mark.slow
def test_power_cuts_catch_a_lease_that_trusts_what_it_reads(monkeypatch):
    monkeypatch.setattr(FakeEnv, "sync_dir", lambda self, path: None)
    with pytest.raises(ScheduleFailure) as found:
        explore_with_power_cuts(Lease, "/tmp/leader")
    assert "two holders of one term" in str(found.value.__cause__)


# Real processes


def keep_barrier(shared):
    global barrier
    barrier = shared


def race(kind, path, options, rounds):
    """Return the terms won in rounds where all read before any writes, and those won freely."""

    class InStep(kind):
        def _write(self, *arguments):
            barrier.wait(60)
            try:
                return super()._write(*arguments)
            finally:
                barrier.wait(60)

    env = Env(storage_options={"s3": options})
    leases = [each(env, path, "racer", seconds=0) for each in (InStep, kind)]
    return [[term for _ in range(rounds) if (term := lease.acquire())] for lease in leases]


@pytest.fixture(scope="module")
def racers():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(RACERS, context, keep_barrier, (context.Barrier(RACERS),)) as pool:
        yield pool


@pytest.fixture(params=ROUNDS)
def place(request, tmp_path):
    """The lease's path, the S3 options, and the number of rounds to race."""
    if request.param == "local":
        return str(tmp_path / "leader"), {}, ROUNDS["local"]
    endpoint = request.getfixturevalue(f"{request.param}_endpoint")
    options = s3_options(endpoint, deadline=600)  # SeaweedFS may hold up a write for long.
    return f"s3://bucket/{unique_name()}/leader", options, ROUNDS[request.param]


def check_race(racers, kind, path, options, rounds):
    runs = [racers.submit(race, kind, path, options, rounds) for _ in range(RACERS)]
    results = [run.result() for run in runs]
    in_step, free = (sorted(t for result in results for t in result[phase]) for phase in (0, 1))
    assert_one_holder_a_term(in_step + free)
    assert in_step == list(range(1, rounds + 1))
    assert free == list(range(rounds + 1, rounds + 1 + len(free)))
    assert free


@pytest.mark.slow
def test_one_holder_a_term_among_processes(racers, place):
    check_race(racers, Lease, *place)


def test_the_race_catches_a_lease_without_the_condition(racers, place):
    with pytest.raises(AssertionError, match="two holders of one term"):
        check_race(racers, WithoutCondition, *place[:2], rounds=2)


@pytest.mark.slow
@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_lost_reply_from_a_real_server(minio_endpoint, is_overtaken):
    path, terms = f"s3://bucket/{unique_name()}/leader", []
    bob = Lease(Env(storage_options={"s3": s3_options(minio_endpoint)}), path, "bob", seconds=0)
    assert bob.acquire() == 1
    with Proxy(minio_endpoint) as proxy:
        ann = Lease(Env(storage_options={"s3": s3_options(proxy.endpoint)}), path, "ann", seconds=0)
        proxy.on("PUT", LoseReply(lambda: is_overtaken and terms.append(bob.acquire())))
        with pytest.raises(errors.UnknownError) if is_overtaken else contextlib.nullcontext():
            terms.append(ann.acquire())
    assert (terms, ann.term) == (([3], None) if is_overtaken else ([2], 2))


@pytest.mark.slow
def test_the_script_takes_over_from_a_killed_leader(place):
    path, options, _ = place
    command = [sys.executable, example.__file__, path, "--seconds=0.3"]
    command += [f"--endpoint-url={options['endpoint_url']}"] if options else []
    keys = os.environ | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    with subprocess.Popen([*command, "--steps=9999"], env=keys, stdout=subprocess.PIPE) as leader:
        try:
            assert leader.stdout.readline() == b"term 1: step 1\n"
        finally:
            leader.kill()
    output = subprocess.check_output([*command, "--steps=2"], env=keys, timeout=60)
    assert output == b"term 2: step 1\nterm 2: step 2\n"
