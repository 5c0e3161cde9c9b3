"""A server whose every step takes 10 ms, against what counting and queueing theory say of it."""

import pytest
from pytest import approx
from subjects import CLOCKWORK, evaluation

from vllm_tune.engine.speed import traffic
from vllm_tune.engine.speed.curve import load_curve
from vllm_tune.engine.speed.figures import latency
from vllm_tune.engine.speed.performance import Latency, Limit
from vllm_tune.engine.speed.predict import predict
from vllm_tune.engine.speed.replica import replica_of
from vllm_tune.engine.speed.screen import Screen
from vllm_tune.errors import CannotEstimateError

# One step for the prompt and the first token, and 49 more: half a second a request.
REQUEST = {"input_tokens": 100, "output_tokens": 50}
FRONT_END = {"request_ms": 3, "prompt_token_us": 20, "transit_ms": 7, "chunk_us": 300}
WIDE = "--max-num-seqs 4096 --max-num-batched-tokens 1000000 --num-gpu-blocks-override 999999"


def server(words="", constants=None, **load):
    found = evaluation(f"--no-async-scheduling {words}", "h200:8", **REQUEST | load)
    return found.launch, found.scenario, found.estimate, {"gpu": CLOCKWORK | (constants or {})}


def served(*args, **load):
    return predict(*server(*args, **load))


def closed_form(*args, **load):
    return Screen(replica_of(*server(*args, **load)))


@pytest.mark.parametrize(
    ("words", "load", "steps"),
    [
        ("", {}, 1),
        ("--max-num-batched-tokens 1000", {"input_tokens": 4500}, 5),
        ("--long-prefill-token-threshold 64", {"input_tokens": 4500}, 1),
        # Only whole blocks of 64 tokens are cached.
        ("--max-num-batched-tokens 128", {"input_tokens": 1000, "shared_prefix_tokens": 700}, 3),
        ("--max-num-batched-tokens 128", {"input_tokens": 1000, "shared_prefix_tokens": 760}, 3),
        ("--max-num-batched-tokens 32", {"input_tokens": 1024, "shared_prefix_tokens": 1024}, 2),
    ],
)
def test_one_user_waits_a_step_for_each_chunk_and_each_token(words, load, steps):
    found, form = served(words, concurrency=1, **load), closed_form(words, **load)
    assert (found.ttft_ms.p50, form.prompt_ms) == approx((10 * steps,) * 2)
    assert (*found.tpot_ms, *found.itl_ms, form.decode_ms(1)) == approx((10,) * 7)
    assert found.requests_per_s == approx(100 / (steps + 49), rel=0.03)
    assert found.output_tokens_per_s == approx(50 * found.requests_per_s)


@pytest.mark.parametrize("words", ["", "--api-server-count 4"])
@pytest.mark.parametrize("load", [{"concurrency": 1}, {"concurrency": 1, "requests": 9}])
def test_the_first_token_also_waits_for_the_api_server_however_many_there_are(words, load):
    found = served(words, FRONT_END | {"chunk_us": 0, "jitter_ms": 4}, **load)
    ttft_ms = 3 + 100 * 0.02 + 10 + 7
    assert (*found.ttft_ms, closed_form(words, FRONT_END).prompt_ms) == approx((ttft_ms,) * 4)
    assert found.requests_per_s == approx(1000 / (ttft_ms + 490), rel=0.01)
    assert found.itl_ms == approx((10, 10, 14), rel=0.002)


@pytest.mark.parametrize(
    ("words", "users", "running"),
    [
        ("", 7, 7),
        ("", 900, 900),
        ("--max-num-seqs 12", 36, 12),
        ("--max-num-seqs 12", 3000, 12),
        ("--max-num-seqs 480", 1440, 480),
        ("--max-num-seqs 12 -dp 3", 108, 36),
        ("-dp 4", 3, 3),
    ],
)
@pytest.mark.parametrize("reply", [50, 1000])
def test_a_steady_crowd_obeys_littles_law(words, users, running, reply):
    words, seconds = f"{WIDE} {words}", reply / 100
    found = served(words, concurrency=users, output_tokens=reply)
    form = closed_form(words, concurrency=users, output_tokens=reply)
    assert (found.requests_per_s, form.requests_per_s_at(users)) == approx(
        (running / seconds,) * 2, rel=0.03
    )
    assert (found.running, found.waiting) == approx((running, users - running), rel=0.03)
    # A request that is sent as one step ends may just miss the next.
    queued_ms = 1000 * seconds * (users / running - 1)
    assert found.ttft_ms.mean == approx(15 + queued_ms, rel=0.03, abs=5.01)
    assert found.tpot_ms.p99 == approx(10, rel=0.01)
    assert found.limit is (Limit.BATCH if users > running else Limit.OVERHEAD)
    assert form.decoders(users) == approx(running * (reply - 1) / reply)


@pytest.mark.parametrize(
    ("width", "waves", "dp"), [(10, 5, 1), (10, 3, 3), (288, 2, 1), (8, 99, 1)]
)
def test_a_burst_is_served_in_waves(width, waves, dp):
    found = served(f"{WIDE} --max-num-seqs {width} -dp {dp}", requests=width * waves * dp)
    assert found.requests_per_s == approx(2 * width * dp, rel=0.03)
    assert found.ttft_ms.mean == approx(10 + 500 * (waves - 1) / 2, rel=0.12)
    assert found.ttft_ms.p99 == approx(10 + 500 * (waves - 1), rel=0.12)


@pytest.mark.parametrize("rounds", [3, 10, 200])
def test_only_the_first_round_of_a_finite_run_waits_for_its_burst(rounds):
    """Each prompt takes 2 ms of the API server, so 20 users leave it 2 ms apart, for good."""
    found = served("", {"request_ms": 2}, concurrency=20, requests=20 * rounds, output_tokens=500)
    assert found.requests_per_s == approx(20 / 5, rel=0.01)
    steady = served("", {"request_ms": 2}, concurrency=20, requests=2000, output_tokens=500)
    first = served("", {"request_ms": 2}, requests=20, output_tokens=500)
    expected = (first.ttft_ms.mean + (rounds - 1) * steady.ttft_ms.mean) / rounds
    assert found.ttft_ms.mean == approx(expected, rel=0.05)


@pytest.mark.parametrize("busy", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("dp", [1, 3])
def test_random_arrivals_wait_as_pollaczek_and_khinchine_say(busy, dp):
    found = served(f"--max-num-seqs 1 -dp {dp}", target_qps=2 * busy * dp)
    wait_ms = 500 * busy / (2 * (1 - busy))
    assert (found.sustained, found.requests_per_s) == (True, approx(2 * busy * dp))
    assert found.ttft_ms.mean - 10 == approx(wait_ms, rel=0.25)
    assert found.running == approx(busy * dp, rel=0.03)
    assert found.waiting == approx(2 * busy * dp * wait_ms / 1000, rel=0.25)


@pytest.mark.parametrize(("rate", "reply"), [(30, 50), (900, 50), (50, 1000)])
def test_with_room_for_all_an_arrival_waits_half_a_step_and_then_its_own(rate, reply):
    found = served(WIDE, target_qps=rate, output_tokens=reply)
    assert found.ttft_ms.mean == approx(15, rel=0.1)
    assert (found.requests_per_s, found.running) == approx((rate, rate * reply / 100), rel=0.15)
    in_flight = closed_form(WIDE, output_tokens=reply).in_flight(rate)
    assert 1 <= in_flight / (rate * reply / 100) <= 1.1


def test_a_finite_run_at_a_rate_counts_its_drain():
    found = served("-dp 2", target_qps=40, requests=62)
    assert found.requests_per_s == approx(62 / (30 / 20 + 0.5), rel=0.01)


def test_a_cap_on_users_that_is_not_reached_changes_nothing():
    capped, free = (served(WIDE, target_qps=900, concurrency=users) for users in (700, None))
    assert capped.ttft_ms == approx(free.ttft_ms)


def test_a_cap_on_users_holds_back_what_arrives_beyond_it():
    found = served(WIDE, target_qps=90_000, concurrency=480, requests=1440)
    assert (found.running, found.requests_per_s) == approx((480, 960), rel=0.05)


@pytest.mark.parametrize(
    ("load", "waiting"),
    [({}, 6 * 60), ({"concurrency": 50}, 38), ({"requests": 9000}, 6 * 300 / 2)],
)
def test_beyond_capacity_the_queue_grows_by_the_excess(load, waiting):
    found = served("--max-num-seqs 12", target_qps=30, **load)
    assert (found.sustained, found.requests_per_s) == (False, approx(24, rel=0.02))
    assert found.waiting == approx(waiting, rel=0.03)
    assert any("after 60 s" in caveat for caveat in found.caveats) == (not load)


@pytest.mark.parametrize(("rate", "sustained"), [(47, True), (49, False)])
def test_capacity_decides_whether_a_rate_is_kept_up(rate, sustained):
    assert served("--max-num-seqs 12 -dp 2", target_qps=rate).sustained is sustained


@pytest.mark.parametrize(("words", "steps"), [("", 1), ("--long-prefill-token-threshold 64", 5)])
def test_the_budget_bounds_the_tokens_of_a_step(words, steps):
    words, load = f"--max-num-batched-tokens 512 {words}", {"input_tokens": 300}
    found, form = served(words, concurrency=300, **load), closed_form(words, **load)
    assert (found.requests_per_s, form.requests_per_s) == approx((51200 / 349,) * 2, rel=0.05)
    assert (found.limit, form.output_tokens_per_s) == (Limit.BUDGET, approx(50 * 51200 / 349))
    assert form.requests_per_s_at(9) == approx(9 * 100 / (49 + steps))


@pytest.mark.parametrize(("shared", "tokens_each"), [(0, 2048 + 300), (1024, 1024 + 300)])
def test_the_cache_seats_as_many_as_it_has_blocks_for(shared, tokens_each):
    """On average a request is half way through its reply, and wastes half of its last block."""
    load = {"input_tokens": 2048, "output_tokens": 600, "shared_prefix_tokens": shared}
    words, seats = "--num-gpu-blocks-override 801 -dp 2", 2 * 800 / (tokens_each / 64 + 0.5)
    assert closed_form(words, **load).width == approx(seats, rel=0.02)
    found = served(words, concurrency=200, **load)
    assert (found.limit, found.running) == (Limit.CACHE, approx(seats, rel=0.05))


@pytest.mark.parametrize(
    ("servers", "interval", "dp"), [(1, 1, 1), (3, 1, 1), (1, 5, 1), (3, 1, 2)]
)
def test_api_servers_bound_the_rate_by_the_work_of_each_request(servers, interval, dp):
    words = f"{WIDE} --api-server-count {servers} --stream-interval {interval} -dp {dp}"
    constants = FRONT_END | {"token_us": 40}
    rate = 1000 * servers / (3 + 100 * 0.02 + 50 * (0.3 / interval + 0.04))
    found = served(words, constants, concurrency=600)
    assert (found.limit, found.requests_per_s) == (Limit.FRONT_END, approx(rate, rel=0.03))
    assert closed_form(words, constants).requests_per_s == approx(rate)
    assert found.ttft_ms.mean + 49 * found.tpot_ms.mean == approx(600_000 / rate, rel=0.05)


@pytest.mark.parametrize("users", [1, 13])
def test_a_stream_interval_lengthens_the_gaps_and_not_the_time_for_each_token(users):
    found = served("--stream-interval 7", concurrency=users)
    assert (*found.itl_ms, found.tpot_ms.mean) == approx((70, 70, 70, 10))


@pytest.mark.parametrize(("acceptance", "tokens"), [(0.75, 4), (None, 3), (0.0, 1)])
def test_accepted_drafts_share_a_step(acceptance, tokens):
    words = "--spec-method ngram --spec-tokens 4 --max-num-batched-tokens 200"
    load = {"acceptance_rate": acceptance, "output_tokens": 121}
    found, form = served(words, concurrency=1, **load), closed_form(words, **load)
    assert (found.tpot_ms.mean, form.decode_ms(1)) == approx((10 / tokens,) * 2)
    assert (found.itl_ms.mean, form.width) == approx((10, 200 / 5))
    assert form.requests_per_s == approx(100 * 200 / (100 + 5 * 120 / tokens))


def test_lengths_are_uniform_within_their_spread():
    load = {"input_tokens": 4000, "output_tokens": 400, "length_spread": 0.6}
    found = served("--max-num-batched-tokens 64", concurrency=1, **load)
    steps = (4000 / 64 + 0.5, 4000 / 64 + 0.5, 1.6 * 4000 / 64)
    assert found.ttft_ms == approx([10 * count for count in steps], rel=0.04)
    assert found.requests_per_s == approx(100 / (63 + 399), rel=0.01)


@pytest.mark.parametrize(
    ("words", "stated", "lengths"),
    [
        ("", (None, None), (1024, 256)),
        ("--max-model-len 1000", (None, None), (800, 200)),
        ("--max-model-len 1000", (900, None), (900, 100)),
        ("--max-model-len 1000", (None, 700), (300, 700)),
    ],
)
def test_a_length_that_is_left_out_is_typical_and_within_the_context(words, stated, lengths):
    found = served(words, input_tokens=stated[0], output_tokens=stated[1], concurrency=1)
    assert (found.input_tokens, found.output_tokens) == lengths


def test_a_request_that_the_cache_cannot_hold_has_no_speed():
    with pytest.raises(CannotEstimateError, match="a request of 150 tokens"):
        served("--num-gpu-blocks-override 3")


def test_percentiles_are_weighted():
    assert latency([(0.3, 1.5), (0.001, 49), (0.002, 49), (0.9, 0.5)]) == approx((10.47, 2, 300))
    assert latency([]) == latency([(1, 0)]) == (0, 0, 0)


def test_an_objective_is_met_up_to_its_p99():
    found = served(concurrency=1)._replace(ttft_ms=Latency(1, 2, 50), tpot_ms=Latency(1, 2, 40))
    at, under = (found._replace(objectives={"ttft": 150, "tpot": ms}).judged() for ms in (40, 30))
    assert (at.missed, at.headroom, at.meets_objectives) == ((), 1, True)
    assert (under.missed, under.headroom, under.meets_objectives) == (("tpot",), 0.75, False)


def test_draws_are_uniform_and_so_are_the_ages_of_independent_users():
    shares = traffic.draws(1)
    assert sorted(int(32 * share) for share in shares[:32]) == list(range(32))
    assert sorted(shares[:32]) != shares[:32]
    ages = traffic.ages(150)
    assert ages == approx([1 - n / 151 for n in range(1, 151)], abs=0.12)


@pytest.mark.parametrize("load", [{"concurrency": 4}, {"target_qps": 1.0}])
def test_a_load_curve_runs_in_round_steps_from_idle_to_saturation(load):
    launch, scenario, estimate, _ = server("--max-num-seqs 200", input_tokens=2000, **load)
    points = load_curve(launch, scenario, estimate)
    loads = [point.load for point in points]
    assert loads == sorted({float(f"{load:.2g}") for load in loads})
    full = evaluation("--max-num-seqs 200 --no-async-scheduling", "h200", **REQUEST)
    full = full.under(scenario.workload._replace(concurrency=250, target_qps=None)).performance
    shares = [point.output_tokens_per_s / full.output_tokens_per_s for point in points]
    assert (len(points) >= 6, shares[0] < 0.25, 0.85 < shares[-1] < 1.1) == (True, True, True)


def test_an_api_server_that_is_slower_than_the_steps_sets_the_gaps():
    found = served("", {"chunk_us": 500}, requests=60, output_tokens=400)
    assert (found.itl_ms.p50, found.tpot_ms.p50) == approx((30, 30), rel=0.03)


@pytest.mark.parametrize("load", [{"concurrency": 13}, {"target_qps": 40}])
def test_chunks_span_steps_of_unlike_batches(load):
    """Each decoder adds to the step, so a chunk of seven takes seven times the mean step."""
    each, chunked = (served(f"--stream-interval {n}", {"sequence_us": 200}, **load) for n in (1, 7))
    assert chunked.itl_ms.mean == approx(7 * each.itl_ms.mean, rel=0.01)
