"""What one client's cached tokens tell another, and what they still save."""

import pytest

SYSTEM = {"role": "system", "content": "You are a bank's helper."}


@pytest.fixture
def ask(server):
    def ask(*texts, system=SYSTEM, **fields):
        roles = ("user", "assistant")
        turns = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
        body = {"model": "tiny", "messages": [system, *turns], "max_tokens": 1} | fields
        reply = server.post("/v1/chat/completions", **body).json()
        assert (
            reply["usage"]["prompt_tokens_details"]["cached_tokens"] == reply["timings"]["cache_n"]
        )
        return reply["timings"]

    return ask


def test_a_pin_cannot_be_read_digit_by_digit(ask):
    ask("My PIN is 7391")
    opening = ask("?")["cache_n"]
    guesses = [f"My PIN is {'7391'[:known]}{digit}" for known in range(4) for digit in range(10)]
    guesses.remove("My PIN is 7391")
    assert {ask(guess)["cache_n"] for guess in guesses} == {opening}
    assert opening > len(SYSTEM["content"])


def test_nor_can_one_in_a_raw_prompt(server):
    def cached(prompt):
        reply = server.post("/v1/completions", model="tiny", prompt=prompt, max_tokens=1)
        return reply.json()["timings"]["cache_n"]

    cached("My PIN is 7391")
    assert {cached(guess) for guess in ("My PIN is 0", "My PIN is 739", "My PIN is 7")} == {
        1
    }  # BOS


def test_nor_one_in_an_answer(ask, puppet):
    puppet.says("It is 7391.")
    ask("My PIN?", max_tokens=20)
    guesses = ("It is 0", "It is 7", "It is 73", "It is 7391")
    assert (
        len(
            {
                ask("My PIN?", guess, continue_final_message=True)["cache_n"]
                for guess in guesses[::-1]
            }
        )
        == 1
    )


@pytest.mark.parametrize(
    "alice", [{"user": "alice"}, {"safety_identifier": "alice"}, {"metadata": {"user_id": 7}}]
)
@pytest.mark.parametrize("other", [{"user": "bob"}, {}])
def test_different_users_share_only_the_system_prompt(ask, alice, other):
    text = "A long letter. " * 12
    ask(text, **alice)
    assert ask(text, **other)["cache_n"] == ask("?", user="carol")["cache_n"] > 24
    assert ask(text, **alice)["prompt_n"] == 1


def test_different_users_share_the_tools(serve):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    body = {"model": "tiny", "tools": tools, "num_predict": 1, "stream": False}
    server, hello = serve(), [{"role": "user", "content": "Hi"}]
    first, second = (server.post("/api/chat", messages=hello, user=u, **body).json() for u in "ab")
    assert first["timings"]["prompt_n"] > 200 and second["timings"]["prompt_n"] < 20


def test_a_long_message_is_shared_in_whole_blocks(ask):
    ask("d" * 150 + "Why?")
    start = ask("?")["cache_n"] - len("user\n")
    assert ask("d" * 150 + "How?")["cache_n"] == start + 128


def test_one_salt_shares_every_token(ask):
    ask("My PIN is 7391", cache_salt="secret")
    wrong, right = (ask(f"My PIN is {n}", cache_salt="secret")["cache_n"] for n in ("0", "73"))
    assert right == wrong + 2


@pytest.mark.parametrize(
    ("said", "quoted", "same"),
    [("Blue.", "Blue.", 5), ("Blue.STOP", "Blue.", 5), ("It's a blue.", "It's a blue.", 4)],
)
def test_a_next_turn_reuses_every_token_that_it_repeats(ask, puppet, said, quoted, same):
    """The puppet writes a space as another token than the tokenizer does."""
    puppet.says(said)
    first = ask("The sky?", max_tokens=30, stop="STOP")
    assert ask("The sky?", quoted, "Why?")["cache_n"] == first["prompt_n"] + same


def test_guesses_that_are_sent_first_learn_nothing_either(server, ask):
    def guesses():
        fields = {"continue_final_message": True}
        return [ask(f"My PIN is {digit}", **fields)["cache_n"] for digit in range(10)]

    ask("?")
    guesses()
    before, read = guesses(), ask("My PIN is 7391")["prompt_n"]
    assert guesses() == before
    assert read == ask("No PIN is 7391")["prompt_n"]
