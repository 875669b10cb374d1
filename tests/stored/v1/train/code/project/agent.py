def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in tokens) / 8 for tokens in completion_ids]


def two_turns(episode):
    episode.chat()
    episode.chat("sure?")
