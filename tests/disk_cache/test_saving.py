"""Few checkpoints are written, and they are the right ones, on real models' shapes."""

import pytest

from tests.support.disk_writes import agent_session, caching_server

slow = pytest.mark.slow
HYBRID, SLIDING = "Qwen3.5-27B", "Gemma 4 31B"


@pytest.mark.parametrize(
    ("name", "drafts", "shared"),
    [
        (HYBRID, False, False),
        pytest.param(HYBRID, True, False, marks=slow),
        pytest.param(HYBRID, False, True, marks=slow),
        pytest.param(SLIDING, False, False, marks=slow),
    ],
)
def test_shares_that_survive_and_bytes_written(record_property, name, drafts, shared):
    with caching_server(name, drafts, shared=shared) as server:
        for is_killed, least in ((True, 0.75), (False, 0.95)):
            for first, turns, keeps in ((20_000, 1, True), (14_000, 9, True), (17_000, 9, False)):
                tokens = server.text(first)
                if turns > 1:
                    server.converse([tokens], turns, 650, 40, keeps_replies=keeps)
                else:
                    server.ask(tokens)
                server.lose_pool(is_killed)
                assert server.ask(tokens + server.text(100)) >= least * len(tokens)
        for length in (20_000, 21_111, 31_000):
            system = server.text(length)
            server.ask(system + server.text(300))
            server.lose_pool(is_killed=False)
            assert server.ask(system + server.text(300)) >= 0.8 * length
        ratio = agent_session(server, 20_000, 600, 30)
        record_property("bytes written over keys and values", f"{ratio:.2f}")
        assert ratio <= 2
        assert len(server.store.keys) == len(server.store.writes), "an entry was written twice"


@slow
def test_a_turn_keeps_the_earlier_checkpoints_that_it_does_not_replace():
    with caching_server(HYBRID) as server:
        # The same prompt is sent again. Then a short turn ends with a header that the next lacks.
        for message, header in ((0, 0), (50, 10)):
            tokens = server.text(17_000)
            server.ask(tokens)
            tokens += server.text(19_210 - len(tokens))
            server.ask(tokens)
            tokens += server.text(message)
            server.ask(tokens, 1000)
            server.lose_pool(is_killed=False)
            assert server.ask(tokens[: len(tokens) - header] + server.text(100)) == 19_200
